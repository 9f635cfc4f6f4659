# The build behind scripts/test-arm.sh. A cross toolchain has no libraries, so this leaves out the
# io layer, which needs zlib, and the GPU backends, and compiles GoogleTest from its sources.
cmake_minimum_required(VERSION 3.24)
project(tenfuse_arm LANGUAGES CXX)
cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)

set(GOOGLETEST_DIR /usr/src/googletest CACHE PATH "GoogleTest's sources")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
add_compile_options(-Wall -Wextra -Wno-psabi -Wno-subobject-linkage)

set(CMAKE_DISABLE_FIND_PACKAGE_ZLIB ON)
set(ZLIB_FOUND TRUE)
include(${PROJECT_SOURCE_DIR}/cmake/CompilerCache.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Dependencies.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Layers.cmake)

# Only the backend is optimised: the rest would take longer to compile than it saves.
add_library(tenfuse_backend INTERFACE)
target_include_directories(tenfuse_backend INTERFACE ${PROJECT_SOURCE_DIR}/src)
add_subdirectory(${PROJECT_SOURCE_DIR}/src/cpu cpu)
target_compile_options(tenfuse_cpu PRIVATE -O3 -DNDEBUG)

set(tests ${PROJECT_SOURCE_DIR}/tests)
set(patterns core platform expr backend autograd ops nn optim library)
list(TRANSFORM patterns REPLACE ".+" ${PROJECT_SOURCE_DIR}/src/\\0/*.cpp)
file(GLOB_RECURSE layers CONFIGURE_DEPENDS ${patterns})
file(GLOB support CONFIGURE_DEPENDS ${tests}/support/*.cpp)
add_library(common STATIC ${layers} ${support}
                          ${GOOGLETEST_DIR}/googletest/src/gtest-all.cc
                          ${GOOGLETEST_DIR}/googlemock/src/gmock-all.cc)
# Only the files of one folder keep clear of each other's names.
set_target_properties(common PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS layers support)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_source_files_properties(${tests}/support/reference_matmul.cpp PROPERTIES COMPILE_OPTIONS -O2
                            SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/library/providers.cpp PROPERTIES
                            COMPILE_DEFINITIONS "TENFUSE_CPU_ONLY;TENFUSE_VERSION=\"arm\"")
target_include_directories(common PUBLIC ${tests})
target_include_directories(common SYSTEM PUBLIC ${GOOGLETEST_DIR}/googletest
  ${GOOGLETEST_DIR}/googletest/include ${GOOGLETEST_DIR}/googlemock
  ${GOOGLETEST_DIR}/googlemock/include)
target_link_libraries(common PUBLIC tenfuse_cpu Threads::Threads)
target_precompile_headers(common PRIVATE <algorithm> <functional> <memory> <mutex> <sstream>
                                         <tenfuse/tenfuse.hpp>)

add_library(test_headers OBJECT ${tests}/conformance/device_test.cpp)
target_link_libraries(test_headers PUBLIC common)
target_precompile_headers(test_headers PRIVATE <gmock/gmock.h> <tenfuse/tenfuse.hpp>)

function(add_arm_program name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE common)
  target_precompile_headers(${name} REUSE_FROM test_headers)
endfunction()

add_arm_program(conformance_test ${tests}/conformance/*.cpp)
add_arm_program(cpu_test ${tests}/cpu/*.cpp)
set(short main device_test elementwise_test matmul_test quantized_test reduce_test softmax_test)
list(TRANSFORM short REPLACE ".+" ${tests}/conformance/\\0.cpp)
add_arm_program(short_test ${short})
