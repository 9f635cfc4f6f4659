tenfuse_add_layer(webgpu USES backend PRIVATE tenfuse_wgpu)
tenfuse_embed_kernels(webgpu webgpu *.wgsl)
# These run once for a kernel, or for much work, and are far smaller so.
file(GLOB rare CONFIGURE_DEPENDS attention/*.cpp)
set_source_files_properties(${rare} adapter.cpp api.cpp blocks.cpp codegen.cpp map_list.cpp sort.cpp
  text_template.cpp PROPERTIES COMPILE_OPTIONS $<$<AND:$<CONFIG:Release,>,$<NOT:$<BOOL:${TENFUSE_SANITIZE}>>>:-Os>)

# The backend looks for wgpu-native beside libtenfuse.
if(TENFUSE_WGPU_LIBRARY)
  configure_file(${TENFUSE_WGPU_LIBRARY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} COPYONLY)
endif()
