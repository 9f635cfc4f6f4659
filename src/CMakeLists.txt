tenfuse_add_layer(core)
tenfuse_add_layer(platform USES core PRIVATE ${CMAKE_DL_LIBS})
tenfuse_add_layer(expr USES core)
tenfuse_add_layer(backend USES expr platform)
add_subdirectory(cpu)
if(TENFUSE_BUILD_GPU)
  add_subdirectory(cuda)
  add_subdirectory(webgpu)
endif()
tenfuse_add_layer(autograd USES core)
tenfuse_add_layer(ops USES autograd backend)
tenfuse_add_layer(nn USES ops)
tenfuse_add_layer(distributed USES ops)
tenfuse_add_layer(io USES ops PRIVATE tenfuse_json ZLIB::ZLIB)

# The one layer that knows which backends are built in.
if(TENFUSE_BUILD_GPU)
  tenfuse_add_layer(library USES cpu cuda webgpu)
else()
  tenfuse_add_layer(library USES cpu)
  target_compile_definitions(tenfuse_library PRIVATE TENFUSE_CPU_ONLY)
endif()
target_compile_definitions(tenfuse_library PRIVATE TENFUSE_VERSION="${PROJECT_VERSION}")

get_property(layers GLOBAL PROPERTY tenfuse_layers)

add_library(tenfuse SHARED)
add_library(tenfuse::tenfuse ALIAS tenfuse)
target_link_libraries(tenfuse PRIVATE ${layers} Threads::Threads)
target_include_directories(tenfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tenfuse PUBLIC cxx_std_20)
# Before 1.0, each minor version has its own ABI. A wheel cannot hold the links.
if(NOT SKBUILD)
  set_target_properties(tenfuse PROPERTIES VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
if(NOT APPLE)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/library/exports.map)
  target_link_options(tenfuse PRIVATE LINKER:--version-script=${exports})
  set_target_properties(tenfuse PROPERTIES LINK_DEPENDS ${exports})
endif()

# The same objects with their internal names in reach, for the tests of single layers.
add_library(tenfuse_internal STATIC EXCLUDE_FROM_ALL)
target_link_libraries(tenfuse_internal PUBLIC ${layers} Threads::Threads)

add_subdirectory(mpi)
