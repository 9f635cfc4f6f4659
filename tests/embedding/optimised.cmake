# A project that sets no build type gets optimised kernels, and keeps its own flags.
file(REMOVE_RECURSE ${WORK})
file(WRITE ${WORK}/program.cpp "int main() {}\n")
file(WRITE ${WORK}/CMakeLists.txt "cmake_minimum_required(VERSION 3.24)
project(user CXX)
add_subdirectory(\"${SOURCE}\" tenfuse)
add_executable(program program.cpp)
target_link_libraries(program PRIVATE tenfuse::tenfuse)
")
execute_process(
  COMMAND ${CMAKE_COMMAND} -S ${WORK} -B ${WORK}/build -G ${GENERATOR} -DCMAKE_BUILD_TYPE=
          -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CXX_FLAGS= -DTENFUSE_DEPS_PREFIX=${DEPS}
          -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  COMMAND_ERROR_IS_FATAL ANY)

set(commands ${WORK}/build/compile_commands.json)
file(STRINGS ${commands} kernel REGEX "\"command\".*/micro_kernel\\.cpp")
file(STRINGS ${commands} program REGEX "\"command\".*program\\.dir/")
if(NOT kernel MATCHES " -O3 " OR NOT program OR program MATCHES " -O3 ")
  message(FATAL_ERROR "Only the first of these should have -O3:\n${kernel}\n${program}")
endif()
