tenfuse_test_program(expr tenfuse_test_support tenfuse)
add_test(NAME expr COMMAND expr_test --gtest_brief=1)
