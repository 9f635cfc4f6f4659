tenfuse_test_program(cuda tenfuse_test_support tenfuse_internal)

# The suites whose names start with Gpu need one. Most of the others need NVRTC alone.
add_test(NAME cuda.host COMMAND cuda_test --gtest_brief=1 --gtest_filter=-Gpu*)
add_test(NAME cuda.gpu COMMAND cuda_test --gtest_brief=1 --gtest_filter=Gpu*)
set_tests_properties(cuda.gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU to test: ")

add_subdirectory(emulator)
