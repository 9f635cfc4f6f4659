file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tenfuse_cli ${sources})
set_target_properties(tenfuse_cli PROPERTIES OUTPUT_NAME tenfuse)
target_link_libraries(tenfuse_cli PRIVATE tenfuse tenfuse_cli11 tenfuse_json ZLIB::ZLIB)
# The time is spent in the library, so the front is built for size.
target_compile_options(tenfuse_cli PRIVATE $<$<CONFIG:Release>:-Os>)
