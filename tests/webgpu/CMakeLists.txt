tenfuse_test_program(webgpu tenfuse_test_support tenfuse_internal tenfuse_wgpu)
# Linked statically, the backend has no libtenfuse beside which to find wgpu-native.
target_compile_definitions(webgpu_test PRIVATE
  TENFUSE_LIBRARY_DIRECTORY="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
add_test(NAME webgpu COMMAND webgpu_test --gtest_brief=1)
