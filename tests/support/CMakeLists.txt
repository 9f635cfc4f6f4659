# Optimised, unlike the tests, because the reference loops are here. It links neither form of the
# library, so that it serves both.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tenfuse_test_support STATIC ${sources})
target_compile_options(tenfuse_test_support PRIVATE -O2)
target_include_directories(tenfuse_test_support PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tenfuse_test_support PUBLIC GTest::gtest)
set_source_files_properties(reference_matmul.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(attention_kernels.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/src)

add_subdirectory(self)
