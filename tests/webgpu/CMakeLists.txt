tenfuse_test_program(webgpu tenfuse_test_support tenfuse_internal tenfuse_wgpu)
# Linked statically, the backend has no libtenfuse beside which to find wgpu-native.
target_compile_definitions(webgpu_test PRIVATE
  TENFUSE_LIBRARY_DIRECTORY="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
add_test(NAME webgpu COMMAND webgpu_test --gtest_brief=1 --gtest_filter=-FaultyDriver.*)

find_library(TENFUSE_VULKAN_LOADER libvulkan.so.1)
if(TENFUSE_VULKAN_LOADER)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/faulty_driver)
  add_library(faulty_driver SHARED faulty_driver/loader.cpp)
  target_compile_definitions(faulty_driver PRIVATE TENFUSE_VULKAN_LOADER="${TENFUSE_VULKAN_LOADER}")
  target_link_libraries(faulty_driver PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faulty_driver PROPERTIES OUTPUT_NAME vulkan SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_test(NAME webgpu.reset COMMAND webgpu_test --gtest_brief=1 --gtest_filter=FaultyDriver.*)
  set_tests_properties(webgpu.reset PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED"
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder})
endif()
