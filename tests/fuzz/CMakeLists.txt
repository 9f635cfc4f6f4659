# `make fuzz` runs these. Only the parsers are compiled again, by clang and with sanitizers; the ops
# that they call come from the ordinary library.

# The ordinary compiler checks the targets too, so that they keep up with the code.
file(GLOB targets CONFIGURE_DEPENDS *_fuzz.cpp)
add_library(fuzz_targets OBJECT ${targets} file_input.cpp)
target_link_libraries(fuzz_targets PRIVATE tenfuse_ops_array tenfuse_test_options)
# Each defines the same entry point.
set_target_properties(fuzz_targets PROPERTIES UNITY_BUILD OFF)

find_program(TENFUSE_CLANG clang++)
if(NOT TENFUSE_CLANG)
  return()
endif()

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
set(source_root ${PROJECT_SOURCE_DIR}/src)

# Sets `result` to the objects of the remaining arguments.
function(tenfuse_fuzz_objects result)
  foreach(source IN LISTS ARGN)
    get_filename_component(name ${source} NAME_WE)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${TENFUSE_CLANG} -std=c++20 -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers}
              -I${PROJECT_SOURCE_DIR}/include -I${source_root} -I${PROJECT_SOURCE_DIR}/tests
              "-idirafter$<JOIN:${tenfuse_deps_include};${ZLIB_INCLUDE_DIRS},;-idirafter>"
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  set(${result} ${objects} PARENT_SCOPE)
endfunction()

function(tenfuse_fuzzer name)
  tenfuse_fuzz_objects(target ${CMAKE_CURRENT_SOURCE_DIR}/${name}_fuzz.cpp)
  set(program ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name}_fuzz)
  add_custom_command(
    OUTPUT ${program}
    COMMAND ${TENFUSE_CLANG} ${sanitizers} ${target} ${ARGN} $<TARGET_FILE:tenfuse>
            ${ZLIB_LIBRARIES} ${TENFUSE_MINIZ_LIBRARY}
            -Wl,-rpath,$<TARGET_FILE_DIR:tenfuse>:$<TARGET_FILE_DIR:tenfuse>/tenfuse -o ${program}
    DEPENDS ${target} ${ARGN} tenfuse VERBATIM)
  set_property(DIRECTORY APPEND PROPERTY fuzzers ${program})
endfunction()

tenfuse_fuzz_objects(core ${source_root}/core/shape.cpp)
file(GLOB io_sources CONFIGURE_DEPENDS ${source_root}/io/*.cpp)
tenfuse_fuzz_objects(io ${io_sources} ${source_root}/platform/files.cpp
                     ${source_root}/platform/atomic_file.cpp
                     ${CMAKE_CURRENT_SOURCE_DIR}/file_input.cpp)
foreach(format IN ITEMS safetensors index npy npz idx gguf)
  tenfuse_fuzzer(${format} ${io} ${core})
endforeach()
tenfuse_fuzz_objects(equation ${source_root}/ops/array/einsum_equation.cpp)
tenfuse_fuzzer(einsum ${equation} ${core})

get_property(programs DIRECTORY PROPERTY fuzzers)
add_custom_target(fuzzers DEPENDS ${programs})
