tenfuse_add_layer(webgpu USES backend PRIVATE tenfuse_wgpu)
tenfuse_embed_kernels(webgpu webgpu *.wgsl)

# The backend looks for wgpu-native beside libtenfuse.
if(TENFUSE_WGPU_LIBRARY)
  configure_file(${TENFUSE_WGPU_LIBRARY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} COPYONLY)
endif()
