tenfuse_add_layer(core)
tenfuse_add_layer(platform USES core PRIVATE ${CMAKE_DL_LIBS})
tenfuse_add_layer(expr USES core)
tenfuse_add_layer(backend USES expr platform)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(webgpu)
tenfuse_add_layer(autograd USES core)
tenfuse_add_layer(ops USES autograd backend)
tenfuse_add_layer(nn USES ops)
tenfuse_add_layer(io USES ops PRIVATE tenfuse_json ZLIB::ZLIB)

# The one layer that knows which backends are built in.
tenfuse_add_layer(library USES cpu cuda webgpu)
target_compile_definitions(tenfuse_library PRIVATE TENFUSE_VERSION="${PROJECT_VERSION}")

get_property(layers GLOBAL PROPERTY tenfuse_layers)

add_library(tenfuse SHARED)
add_library(tenfuse::tenfuse ALIAS tenfuse)
target_link_libraries(tenfuse PRIVATE ${layers} Threads::Threads)
target_include_directories(tenfuse PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_features(tenfuse PUBLIC cxx_std_20)

# The same objects with their internal names in reach, for the tests of single layers.
add_library(tenfuse_internal STATIC EXCLUDE_FROM_ALL)
target_link_libraries(tenfuse_internal PUBLIC ${layers} Threads::Threads)
