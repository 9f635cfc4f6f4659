tenfuse_test_program(core tenfuse_test_support tenfuse)
add_test(NAME core COMMAND core_test --gtest_brief=1)
