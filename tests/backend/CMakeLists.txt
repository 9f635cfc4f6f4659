tenfuse_test_program(backend tenfuse_test_support tenfuse)
add_test(NAME backend COMMAND backend_test --gtest_brief=1)
add_subdirectory(allocator)
