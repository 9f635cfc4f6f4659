tenfuse_test_program(allocator tenfuse_test_support tenfuse_internal)
add_test(NAME allocator COMMAND allocator_test --gtest_brief=1)
