# The library takes only headers from its dependencies, and opens wgpu-native at run time. All come
# from the prefix TENFUSE_DEPS_PREFIX, so a copy of that folder serves a machine with no network.
# What it lacks is installed from conda-forge if micromamba, mamba or conda is on the PATH, and
# otherwise from a pinned release on GitHub. Each licence goes into its share/licenses.

set(TENFUSE_DEPS_PREFIX "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Private prefix for dependencies")

set(tenfuse_deps_include ${TENFUSE_DEPS_PREFIX}/include)
set(tenfuse_deps_licenses ${TENFUSE_DEPS_PREFIX}/share/licenses)
set(tenfuse_downloads ${PROJECT_BINARY_DIR}/downloads)
set(tenfuse_wgpu_library ${CMAKE_SHARED_LIBRARY_PREFIX}wgpu_native${CMAKE_SHARED_LIBRARY_SUFFIX})

function(tenfuse_install_from_conda)
  find_program(TENFUSE_CONDA NAMES micromamba mamba conda NO_CMAKE_FIND_ROOT_PATH)
  if(NOT TENFUSE_CONDA)
    return()
  endif()
  list(JOIN ARGN ", " names)
  message(STATUS "Installing ${names} from conda-forge into ${TENFUSE_DEPS_PREFIX}")
  set(environment ${tenfuse_downloads}/conda)
  file(REMOVE_RECURSE ${environment})
  execute_process(
    COMMAND ${TENFUSE_CONDA} create --yes --quiet --no-deps --prefix ${environment}
            --override-channels --channel conda-forge ${ARGN}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    message(STATUS "conda-forge did not serve them, so GitHub is next: ${output}")
    return()
  endif()
  # A package's licences stay in conda's cache, which its record names.
  file(GLOB records ${environment}/conda-meta/*.json)
  foreach(record IN LISTS records)
    file(READ ${record} text)
    string(JSON package GET "${text}" name)
    string(JSON unpacked ERROR_VARIABLE unknown GET "${text}" extracted_package_dir)
    file(GLOB licenses ${unpacked}/info/licenses/*)
    file(COPY ${licenses} DESTINATION ${tenfuse_deps_licenses}/${package})
  endforeach()
  file(GLOB library ${environment}/lib/${tenfuse_wgpu_library})
  file(COPY ${library} DESTINATION ${TENFUSE_DEPS_PREFIX}/lib)
  file(COPY ${environment}/include DESTINATION ${TENFUSE_DEPS_PREFIX})
  file(REMOVE_RECURSE ${environment})
endfunction()

# Downloads `path` from GitHub into `folder`, under its own name.
function(tenfuse_download path sha256 folder)
  set(url https://github.com/${path})
  set(part ${tenfuse_downloads}/part)
  message(STATUS "Downloading ${url}")
  file(DOWNLOAD ${url} ${part} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
  list(POP_FRONT status code)
  if(NOT code EQUAL 0)
    message(FATAL_ERROR "tenfuse cannot download ${url}: ${status}. Put micromamba, mamba or conda "
      "on the PATH, or set TENFUSE_DEPS_PREFIX to a copy of the .deps folder of another checkout.")
  endif()
  file(SHA256 ${part} found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${url} has the SHA-256 ${found}, and not the pinned ${sha256}.")
  endif()
  cmake_path(GET path FILENAME name)
  file(MAKE_DIRECTORY ${folder})
  file(COPY_FILE ${part} ${folder}/${name})
endfunction()

# Copies what matches the pattern `headers` in a release's archive, and its licences and library.
function(tenfuse_install_from_github package path sha256 headers)
  set(folder ${tenfuse_downloads}/${package})
  cmake_path(GET path FILENAME archive)
  tenfuse_download(${path} ${sha256} ${folder})
  file(ARCHIVE_EXTRACT INPUT ${folder}/${archive} DESTINATION ${folder})
  file(GLOB licenses ${folder}/*/LICENSE*)
  file(MAKE_DIRECTORY ${tenfuse_deps_licenses}/${package})
  file(COPY ${licenses} DESTINATION ${tenfuse_deps_licenses}/${package})
  file(GLOB library ${folder}/lib/${tenfuse_wgpu_library})
  file(COPY ${library} DESTINATION ${TENFUSE_DEPS_PREFIX}/lib)
  file(GLOB headers ${folder}/${headers})
  file(COPY ${headers} DESTINATION ${tenfuse_deps_include})
  file(REMOVE_RECURSE ${folder})
endfunction()

# Defines the interface target tenfuse_<name>, which has `header` on its include path. CONDA names
# the packages, and GITHUB gives the arguments of tenfuse_install_from_github.
function(tenfuse_require name header)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "CONDA;GITHUB")
  if(NOT EXISTS ${tenfuse_deps_include}/${header})
    tenfuse_install_from_conda(${arg_CONDA})
  endif()
  if(NOT EXISTS ${tenfuse_deps_include}/${header})
    tenfuse_install_from_github(${arg_GITHUB})
  endif()
  add_library(tenfuse_${name} INTERFACE)
  target_include_directories(tenfuse_${name} SYSTEM INTERFACE ${tenfuse_deps_include})
endfunction()

find_package(Threads REQUIRED)
find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "tenfuse needs zlib's headers: install zlib1g-dev or your system's like.")
endif()

tenfuse_require(highway hwy/highway.h CONDA libhwy=1.3
  GITHUB libhwy google/highway/archive/refs/tags/1.3.0.tar.gz
         07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2 */hwy)
tenfuse_require(json nlohmann/json.hpp CONDA nlohmann_json=3
  GITHUB nlohmann_json nlohmann/json/releases/download/v3.12.0/json.tar.xz
         42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa */include/nlohmann)
tenfuse_require(dlpack dlpack/dlpack.h CONDA dlpack=1
  GITHUB dlpack dmlc/dlpack/archive/v1.3.tar.gz
         f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f */include/dlpack)
if(TENFUSE_BUILD_CLI)
  tenfuse_require(cli11 CLI/CLI.hpp CONDA cli11=2
    GITHUB cli11 CLIUtils/CLI11/archive/v2.7.2.tar.gz
           46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da */include/CLI)
endif()

if(NOT TENFUSE_BUILD_GPU)
  return()
endif()

# wgpu-native's ABI changes with each major version. Its releases are built for each system.
set(wgpu_version v27.0.4.0)
set(wgpu_sha256_linux-x86_64 271481ef76fbf3ea09631a6079e9493636ecf813cd9c92306c44a1a452991ba1)
set(wgpu_sha256_linux-aarch64 a2f22248200997b69373273b10d50a58164f6ed840877289f3e46bff317b134e)
set(wgpu_sha256_macos-x86_64 660fe9be59b555ec1d7c839e5cf8b6c71762938af61ab444a7a58dd87970dba2)
set(wgpu_sha256_macos-aarch64 15367c26fdbe6892db35007d39f3883593384e777360b70e6bd704cb5dedde53)
string(REPLACE arm64 aarch64 wgpu_system "${CMAKE_HOST_SYSTEM_NAME}-${CMAKE_HOST_SYSTEM_PROCESSOR}")
string(REPLACE Darwin macos wgpu_system ${wgpu_system})
string(TOLOWER ${wgpu_system} wgpu_system)
if(NOT DEFINED wgpu_sha256_${wgpu_system} AND NOT EXISTS ${tenfuse_deps_include}/wgpu.h)
  message(FATAL_ERROR "wgpu-native has no release for ${wgpu_system}; set TENFUSE_BUILD_GPU=OFF.")
endif()
tenfuse_require(wgpu wgpu.h CONDA wgpu-native=27 webgpu-headers
  GITHUB wgpu-native
         gfx-rs/wgpu-native/releases/download/${wgpu_version}/wgpu-${wgpu_system}-release.zip
         ${wgpu_sha256_${wgpu_system}} include/webgpu/*.h)
find_file(TENFUSE_WGPU_LIBRARY ${tenfuse_wgpu_library} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
          NO_CACHE PATHS ${TENFUSE_DEPS_PREFIX}/lib)

# Its archives on GitHub have no licences, and so leave this folder empty.
file(GLOB wgpu_licenses ${tenfuse_deps_licenses}/wgpu-native/*)
if(EXISTS ${tenfuse_deps_licenses}/wgpu-native AND NOT wgpu_licenses)
  tenfuse_download(webgpu-native/webgpu-headers/raw/bac520839ff5ed2e2b648ed540bd9ec45edbccbc/LICENSE
    17420d366df90c474bd70ad474694956cdb7fc64be70387a49a45458c4152d22
    ${tenfuse_deps_licenses}/webgpu-headers)
  tenfuse_download(gfx-rs/wgpu-native/raw/${wgpu_version}/LICENSE.MIT
    c7fea58d1cfe49634cd92e54fc10a9d871f4b275321a4cd8c09e449122caaeb4
    ${tenfuse_deps_licenses}/wgpu-native)
endif()
