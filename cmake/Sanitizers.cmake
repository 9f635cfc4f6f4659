# Applies TENFUSE_SANITIZE. The sanitizer's run-time library is linked as a shared one, so that
# Python can preload it; `tenfuse_python_sanitizer` is the environment for that.
if(NOT TENFUSE_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=${TENFUSE_SANITIZE} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${TENFUSE_SANITIZE})

function(tenfuse_compiler_file name result)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name} OUTPUT_VARIABLE path
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${path} PARENT_SCOPE)
endfunction()

if(TENFUSE_SANITIZE MATCHES thread)
  set(sanitizer tsan)
else()
  set(sanitizer asan)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  tenfuse_compiler_file(lib${sanitizer}.so sanitizer_runtime)
else()
  tenfuse_compiler_file(libclang_rt.${sanitizer}-${CMAKE_SYSTEM_PROCESSOR}.so sanitizer_runtime)
  cmake_path(GET sanitizer_runtime PARENT_PATH sanitizer_folder)
  add_link_options(-shared-libsan LINKER:-rpath,${sanitizer_folder})
endif()
# The sanitizer wraps libstdc++'s `throw`, and so needs that library loaded from the start. Python
# does not free everything at exit, so leaks are left to the C++ tests.
set(tenfuse_python_sanitizer LD_PRELOAD=${sanitizer_runtime}:libstdc++.so.6
                             LSAN_OPTIONS=detect_leaks=0)
