tenfuse_add_layer(webgpu USES backend PRIVATE tenfuse_wgpu)
tenfuse_embed_kernels(webgpu webgpu *.wgsl)
# Most of a launch's time is wgpu's, and this takes two fifths off the layer's size.
if(NOT TENFUSE_SANITIZE)
  target_compile_options(tenfuse_webgpu PRIVATE $<$<CONFIG:Release,>:-Os>)
endif()

# The backend looks for wgpu-native beside libtenfuse.
if(TENFUSE_WGPU_LIBRARY)
  configure_file(${TENFUSE_WGPU_LIBRARY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} COPYONLY)
endif()
