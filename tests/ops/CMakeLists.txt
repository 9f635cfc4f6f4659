tenfuse_test_program(ops tenfuse_test_support tenfuse)
add_test(NAME ops COMMAND ops_test --gtest_brief=1)
