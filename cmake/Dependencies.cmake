# Every dependency but zlib comes from the prefix TENFUSE_DEPS_PREFIX, so a copy of that folder serves
# a machine with no network. What it lacks is installed from conda-forge if micromamba, mamba or conda
# is on the PATH, and otherwise from a pinned release on GitHub. Licences go into share/licenses.

include(FetchContent)
set(TENFUSE_DEPS_PREFIX "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Private prefix for dependencies")
set(tenfuse_deps_include ${TENFUSE_DEPS_PREFIX}/include)
set(tenfuse_staging ${PROJECT_BINARY_DIR}/downloads)

function(tenfuse_copy pattern folder)
  file(GLOB files ${pattern})
  file(COPY ${files} DESTINATION ${TENFUSE_DEPS_PREFIX}/${folder})
endfunction()

# Defines the interface target tenfuse_<name>, which has `header` on its include path. CONDA names the
# packages. GITHUB gives an archive, its SHA-256, and its headers; without those, it is built.
function(tenfuse_require name header)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" LIBRARY "CONDA;GITHUB")
  add_library(tenfuse_${name} INTERFACE)
  target_include_directories(tenfuse_${name} SYSTEM INTERFACE ${tenfuse_deps_include})
  if(EXISTS ${tenfuse_deps_include}/${header})
    return()
  endif()
  message(STATUS "Installing ${name} into ${TENFUSE_DEPS_PREFIX}. With no network, set "
                 "TENFUSE_DEPS_PREFIX to a copy of another checkout's .deps.")
  file(REMOVE_RECURSE ${tenfuse_staging})
  set(root ${tenfuse_staging}/${name})
  set(headers include/*)
  find_program(TENFUSE_CONDA NAMES micromamba mamba conda NO_CMAKE_FIND_ROOT_PATH)
  if(TENFUSE_CONDA)
    execute_process(COMMAND ${TENFUSE_CONDA} create --yes --quiet --no-deps --prefix ${root}
                            --override-channels --channel conda-forge ${arg_CONDA} OUTPUT_QUIET)
  endif()
  if(EXISTS ${root}/include/${header})
    # A package's licences stay in conda's cache, which its record names.
    file(GLOB records ${root}/conda-meta/*.json)
    foreach(record IN LISTS records)
      file(READ ${record} text)
      string(JSON package GET "${text}" name)
      string(JSON unpacked ERROR_VARIABLE unknown GET "${text}" extracted_package_dir)
      tenfuse_copy(${unpacked}/info/licenses/* share/licenses/${package})
    endforeach()
  else()
    list(POP_FRONT arg_GITHUB archive sha256)
    FetchContent_Populate(${name} QUIET URL https://github.com/${archive} URL_HASH SHA256=${sha256}
      TLS_VERIFY ON DOWNLOAD_EXTRACT_TIMESTAMP OFF SOURCE_DIR ${root}
      SUBBUILD_DIR ${tenfuse_staging}/fetch BINARY_DIR ${tenfuse_staging}/build)
    string(REGEX MATCH "^[^=]+" package "${arg_CONDA}")
    tenfuse_copy(${root}/LICENSE* share/licenses/${package})
    if(arg_GITHUB)
      set(headers ${arg_GITHUB})
    else()
      execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_QUIET COMMAND ${CMAKE_CTEST_COMMAND}
        --build-and-test ${root} ${tenfuse_staging}/build --build-generator ${CMAKE_GENERATOR}
        --build-target install --build-options -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON
        -DBUILD_EXAMPLES=OFF -DBUILD_TESTS=OFF -DCMAKE_INSTALL_PREFIX=${root}
        -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM})
    endif()
  endif()
  if(arg_LIBRARY)
    tenfuse_copy(${root}/lib/${arg_LIBRARY} lib)
  endif()
  tenfuse_copy(${root}/${headers} include)
  file(REMOVE_RECURSE ${tenfuse_staging})
endfunction()

find_package(Threads REQUIRED)
find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "tenfuse needs zlib's headers: install zlib1g-dev or your system's like.")
endif()

tenfuse_require(highway hwy/highway.h CONDA libhwy=1.3
  GITHUB google/highway/archive/refs/tags/1.3.0.tar.gz
         07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2 hwy)
tenfuse_require(json nlohmann/json.hpp CONDA nlohmann_json=3
  GITHUB nlohmann/json/releases/download/v3.12.0/json.tar.xz
         42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa include/nlohmann)
tenfuse_require(dlpack dlpack/dlpack.h CONDA dlpack=1.3
  GITHUB dmlc/dlpack/archive/v1.3.tar.gz
         f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f include/dlpack)
tenfuse_require(miniz miniz/miniz.h CONDA miniz=3.1 LIBRARY libminiz.*
  GITHUB richgel999/miniz/archive/refs/tags/3.1.1.tar.gz
         8bb29c7bd6f22356e5583e794bed4a0b3e6dfcbcadb49974fc9270ccca1e5557)
# A copy under its soname lies where an install has it.
file(GLOB soname RELATIVE ${TENFUSE_DEPS_PREFIX}/lib ${TENFUSE_DEPS_PREFIX}/lib/libminiz.so.3
     ${TENFUSE_DEPS_PREFIX}/lib/libminiz.3.dylib)
set(TENFUSE_MINIZ_LIBRARY ${PROJECT_BINARY_DIR}/lib/tenfuse/${soname})
configure_file(${TENFUSE_DEPS_PREFIX}/lib/${soname} ${TENFUSE_MINIZ_LIBRARY} COPYONLY)
target_link_libraries(tenfuse_miniz INTERFACE ${TENFUSE_MINIZ_LIBRARY})
if(TENFUSE_BUILD_CLI)
  tenfuse_require(cli11 CLI/CLI.hpp CONDA cli11=2
    GITHUB CLIUtils/CLI11/archive/v2.7.2.tar.gz
           46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da include/CLI)
endif()

# Its ABI changes with each major version. Up to 29, none survives a lost device (docs/webgpu.md).
if(TENFUSE_BUILD_GPU)
  set(wgpu_Linux_x86_64 linux-x86_64-release.zip
      271481ef76fbf3ea09631a6079e9493636ecf813cd9c92306c44a1a452991ba1)
  set(wgpu_Linux_aarch64 linux-aarch64-release.zip
      a2f22248200997b69373273b10d50a58164f6ed840877289f3e46bff317b134e)
  set(wgpu_Darwin_x86_64 macos-x86_64-release.zip
      660fe9be59b555ec1d7c839e5cf8b6c71762938af61ab444a7a58dd87970dba2)
  set(wgpu_Darwin_arm64 macos-aarch64-release.zip
      15367c26fdbe6892db35007d39f3883593384e777360b70e6bd704cb5dedde53)
  set(wgpu_release ${wgpu_${CMAKE_HOST_SYSTEM_NAME}_${CMAKE_HOST_SYSTEM_PROCESSOR}})
  if(NOT wgpu_release AND NOT EXISTS ${tenfuse_deps_include}/wgpu.h)
    message(FATAL_ERROR "wgpu-native has no release for this system; set TENFUSE_BUILD_GPU=OFF.")
  endif()
  tenfuse_require(wgpu wgpu.h CONDA wgpu-native=27 webgpu-headers LIBRARY libwgpu_native.[sd]*
    GITHUB gfx-rs/wgpu-native/releases/download/v27.0.4.0/wgpu-${wgpu_release} include/webgpu/*.h)
  find_library(TENFUSE_WGPU_LIBRARY wgpu_native PATHS ${TENFUSE_DEPS_PREFIX}/lib NO_DEFAULT_PATH
               NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
endif()
