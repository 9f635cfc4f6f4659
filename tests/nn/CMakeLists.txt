tenfuse_test_program(nn tenfuse_test_support tenfuse)
add_test(NAME nn COMMAND nn_test --gtest_brief=1)
