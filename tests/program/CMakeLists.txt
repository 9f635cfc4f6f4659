tenfuse_test_program(program tenfuse_internal)
add_test(NAME program COMMAND program_test --gtest_brief=1)
