tenfuse_test_program(support tenfuse_test_support tenfuse)
add_test(NAME support COMMAND support_test --gtest_brief=1)
