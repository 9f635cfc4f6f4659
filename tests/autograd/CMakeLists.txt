tenfuse_test_program(autograd tenfuse_test_support tenfuse)
add_test(NAME autograd COMMAND autograd_test --gtest_brief=1)
