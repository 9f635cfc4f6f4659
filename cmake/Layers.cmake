# With TENFUSE_PRECOMPILE_HEADERS, gives `target` the standard headers and any further arguments,
# compiled once for all targets of `group`. These must have the same flags.
function(tenfuse_precompile target group)
  if(NOT TENFUSE_PRECOMPILE_HEADERS)
    return()
  endif()
  get_property(first GLOBAL PROPERTY tenfuse_precompiled_${group})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    target_precompile_headers(${target} PRIVATE <algorithm> <cmath> <functional> <map> <memory>
      <mutex> <optional> <span> <sstream> <string> <unordered_map> <variant> <vector> ${ARGN})
    set_property(GLOBAL PROPERTY tenfuse_precompiled_${group} ${target})
  endif()
endfunction()

# A layer is a folder of src/ and an object library. Its include path holds a link to itself and to
# the layers that it USES, and nothing else, so an include against the order does not compile.
# The target of ops/core is tenfuse_ops_core. A FLAT layer leaves its subfolders to other layers.
function(tenfuse_add_layer path)
  cmake_parse_arguments(PARSE_ARGV 1 arg "FLAT" "" "USES;PRIVATE")
  string(REPLACE / _ name ${path})
  string(REPLACE / _ arg_USES "${arg_USES}")
  set(folder ${PROJECT_SOURCE_DIR}/src/${path})
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  cmake_path(GET path PARENT_PATH parent)
  file(MAKE_DIRECTORY ${root}/${parent})
  file(CREATE_LINK ${folder} ${root}/${path} SYMBOLIC)

  if(arg_FLAT)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  else()
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  endif()
  add_library(tenfuse_${name} OBJECT ${sources})
  target_include_directories(tenfuse_${name} PUBLIC ${root} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(tenfuse_${name} PRIVATE -fno-semantic-interposition)
  # -O3 is for the CPU's kernels, and for what every call goes through. The rest is smaller without.
  if(NOT name MATCHES "^(cpu|core|backend|autograd|ops_core|cuda_runtime)$" AND NOT TENFUSE_SANITIZE)
    set(level -O2)
    if(name MATCHES "^(io|nn|distributed|ops_graph)$")
      set(level -Os)
    endif()
    target_compile_options(tenfuse_${name} PRIVATE $<$<CONFIG:Release,>:${level}>)
  endif()
  list(TRANSFORM arg_USES PREPEND tenfuse_)
  target_link_libraries(tenfuse_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
  set_property(GLOBAL APPEND PROPERTY tenfuse_layers tenfuse_${name})
  # A precompiled header would hide a missing #include, so a build that can be shipped has none.
  # The CPU layer has flags of its own.
  if(TENFUSE_SANITIZE AND NOT name STREQUAL cpu)
    tenfuse_precompile(tenfuse_${name} layers)
  endif()
endfunction()

# Embeds in `layer` the files that match `pattern` under src/<backend>/kernels, by their paths from
# there, and defines `std::span<const EmbeddedFile> tenfuse::<backend>::embedded_files()`.
function(tenfuse_embed_kernels layer backend pattern)
  string(REPLACE / _ layer ${layer})
  set(folder ${PROJECT_SOURCE_DIR}/src/${backend}/kernels)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${folder}/${pattern})
  set(script ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${backend}_embedded_files.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DBACKEND=${backend} -DFOLDER=${folder} "-DFILES=${files}"
            -DOUTPUT=${output} -P ${script}
    DEPENDS ${files} ${script}
    COMMENT "Embedding the ${backend} kernels"
    VERBATIM)
  target_sources(tenfuse_${layer} PRIVATE ${output})
  # The lint preset generates nothing.
  set_source_files_properties(${output} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
