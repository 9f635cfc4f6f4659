find_package(GTest)
if(NOT TARGET GTest::gmock_main)
  message(FATAL_ERROR "The tests need GoogleTest: install libgtest-dev and libgmock-dev.")
endif()

# Tests are mostly assertions, which take long to optimise and gain nothing from it.
add_library(tenfuse_test_options INTERFACE)
target_compile_options(tenfuse_test_options INTERFACE -O0)
target_include_directories(tenfuse_test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tenfuse_test_options INTERFACE GTest::gmock_main)

# Builds the calling folder's sources into `<name>_test`, linked with the remaining arguments:
# `tenfuse` for the public interface, or `tenfuse_internal`.
function(tenfuse_test_program name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE tenfuse_test_options ${ARGN})
  tenfuse_precompile(${name}_test tests <gmock/gmock.h> <filesystem> <random> <thread>)
  # Files that are compiled together instantiate GoogleTest's templates once.
  if(TENFUSE_PRECOMPILE_HEADERS)
    set_target_properties(${name}_test PROPERTIES UNITY_BUILD ON)
  endif()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
if(NOT TENFUSE_BUILD_GPU)
  list(FILTER suites EXCLUDE REGEX "/(cuda|webgpu)/CMakeLists.txt$")
endif()
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
