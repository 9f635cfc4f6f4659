tenfuse_test_program(io tenfuse_test_support tenfuse ZLIB::ZLIB)
add_test(NAME io COMMAND io_test --gtest_brief=1)
