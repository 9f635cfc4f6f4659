# Resolves every dependency. The library takes only headers from them, so nothing of theirs is on
# the run path; wgpu-native is opened at run time. For each, in turn:
#   1. an installed copy;
#   2. the private prefix TENFUSE_DEPS_PREFIX, filled from conda-forge if micromamba, mamba or conda
#      is on the PATH. A copy of that folder is all that a machine with no network needs;
#   3. a pinned release from GitHub.

include(FetchContent)

set(TENFUSE_DEPS_PREFIX "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Private prefix for dependencies")

set(tenfuse_conda_packages
    libhwy=1.3 wgpu-native=27 webgpu-headers dlpack=1 nlohmann_json=3 cli11=2)
set(tenfuse_wgpu_release v27.0.4.0)
set(tenfuse_wgpu_library ${CMAKE_SHARED_LIBRARY_PREFIX}wgpu_native${CMAKE_SHARED_LIBRARY_SUFFIX})

# Sets `result` to the licence files of `package`, if that is in the conda `environment`. They stay
# in conda's cache of packages.
function(tenfuse_conda_licenses environment package result)
  set(files "")
  file(GLOB records ${environment}/conda-meta/${package}-[0-9]*.json)
  foreach(record IN LISTS records)
    file(READ ${record} text)
    string(JSON unpacked ERROR_VARIABLE error GET "${text}" extracted_package_dir)
    if(NOT error)
      file(GLOB files ${unpacked}/info/licenses/*)
    endif()
  endforeach()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

function(tenfuse_fill_prefix)
  get_property(tried GLOBAL PROPERTY tenfuse_tried_conda)
  find_program(TENFUSE_CONDA NAMES micromamba mamba conda NO_CMAKE_FIND_ROOT_PATH)
  if(tried OR NOT TENFUSE_CONDA)
    return()
  endif()
  set_property(GLOBAL PROPERTY tenfuse_tried_conda TRUE)
  list(JOIN tenfuse_conda_packages ", " names)
  message(STATUS "Installing ${names} from conda-forge into ${TENFUSE_DEPS_PREFIX}")
  set(environment ${PROJECT_BINARY_DIR}/conda-environment)
  file(REMOVE_RECURSE ${environment})
  execute_process(
    COMMAND ${TENFUSE_CONDA} create --yes --quiet --no-deps --prefix ${environment}
            --override-channels --channel conda-forge ${tenfuse_conda_packages}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    file(COPY ${environment}/include DESTINATION ${TENFUSE_DEPS_PREFIX})
    file(COPY ${environment}/lib/${tenfuse_wgpu_library} DESTINATION ${TENFUSE_DEPS_PREFIX}/lib)
    list(TRANSFORM tenfuse_conda_packages REPLACE "=.*" "" OUTPUT_VARIABLE packages)
    foreach(package IN LISTS packages)
      tenfuse_conda_licenses(${environment} ${package} files)
      file(COPY ${files} DESTINATION ${TENFUSE_DEPS_PREFIX}/share/licenses/${package})
    endforeach()
  else()
    message(STATUS "conda-forge did not serve them, so GitHub is next: ${output}")
  endif()
  file(REMOVE_RECURSE ${environment})
endfunction()

# Makes `path` a whole copy of `url`, unless it exists. Sets `failure` to the reason, or to nothing.
function(tenfuse_download url path failure)
  set(${failure} "" PARENT_SCOPE)
  if(EXISTS ${path})
    return()
  endif()
  message(STATUS "Downloading ${url}")
  file(DOWNLOAD ${url} ${path}.part STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
  list(POP_FRONT status code)
  if(code EQUAL 0)
    file(RENAME ${path}.part ${path})
  else()
    file(REMOVE ${path}.part)
    set(${failure} "${status}" PARENT_SCOPE)
  endif()
endfunction()

# Unpacks `url` and sets `result` to the folder that holds `header`, or stops with advice.
function(tenfuse_fetch name url header result)
  get_filename_component(file ${url} NAME)
  set(archive ${PROJECT_BINARY_DIR}/downloads/${name}-${file})
  tenfuse_download(${url} ${archive} failure)
  if(failure)
    message(FATAL_ERROR
      "tenfuse needs ${name} (${header}). It is not installed, conda-forge did not serve it, and "
      "its download failed: ${failure}. Put micromamba, mamba or conda on the PATH, or install "
      "${name}, or set TENFUSE_DEPS_PREFIX to a copy of the .deps folder of another checkout.")
  endif()
  # SOURCE_SUBDIR names no folder, so that the dependency's own build is not run.
  FetchContent_Declare(tenfuse_${name} URL ${archive} SOURCE_SUBDIR headers-only
                       DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(tenfuse_${name})
  foreach(folder IN ITEMS . include include/webgpu)
    if(EXISTS ${tenfuse_${name}_SOURCE_DIR}/${folder}/${header})
      set(${result} ${tenfuse_${name}_SOURCE_DIR}/${folder} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Defines the interface target tenfuse_<name>, which has HEADER on its include path.
function(tenfuse_require name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;TARGET;URL" "PACKAGE")
  if(arg_PACKAGE)
    find_package(${arg_PACKAGE} CONFIG QUIET)
  endif()
  if(arg_TARGET AND TARGET ${arg_TARGET})
    get_target_property(folder ${arg_TARGET} INTERFACE_INCLUDE_DIRECTORIES)
  else()
    set(folder ${TENFUSE_DEPS_PREFIX}/include)
    if(NOT EXISTS ${folder}/${arg_HEADER}
       OR (TENFUSE_INSTALL AND NOT EXISTS ${TENFUSE_DEPS_PREFIX}/share/licenses))
      tenfuse_fill_prefix()
    endif()
    if(NOT EXISTS ${folder}/${arg_HEADER})
      tenfuse_fetch(${name} ${arg_URL} ${arg_HEADER} folder)
    endif()
  endif()
  add_library(tenfuse_${name} INTERFACE)
  target_include_directories(tenfuse_${name} SYSTEM INTERFACE ${folder})
  set(tenfuse_${name}_include ${folder} PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)
find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "tenfuse needs zlib's headers: install zlib1g-dev or your system's like.")
endif()

tenfuse_require(highway HEADER hwy/highway.h PACKAGE hwy 1.3 TARGET hwy::hwy
  URL https://github.com/google/highway/archive/refs/tags/1.3.0.tar.gz)
tenfuse_require(json HEADER nlohmann/json.hpp PACKAGE nlohmann_json 3.11
  TARGET nlohmann_json::nlohmann_json
  URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz)
tenfuse_require(dlpack HEADER dlpack/dlpack.h PACKAGE dlpack 1.0 TARGET dlpack::dlpack
  URL https://github.com/dmlc/dlpack/archive/refs/tags/v1.2.tar.gz)
if(TENFUSE_BUILD_CLI)
  tenfuse_require(cli11 HEADER CLI/CLI.hpp PACKAGE CLI11 2.3 TARGET CLI11::CLI11
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.5.0.tar.gz)
endif()

if(NOT TENFUSE_BUILD_GPU)
  return()
endif()

# wgpu-native has no CMake package, and its ABI changes with each major version.
if(APPLE)
  set(wgpu_system macos)
else()
  set(wgpu_system linux)
endif()
string(REPLACE arm64 aarch64 wgpu_processor "${CMAKE_HOST_SYSTEM_PROCESSOR}")
tenfuse_require(wgpu HEADER wgpu.h
  URL https://github.com/gfx-rs/wgpu-native/releases/download/${tenfuse_wgpu_release}/wgpu-${wgpu_system}-${wgpu_processor}-release.zip)
find_file(TENFUSE_WGPU_LIBRARY ${tenfuse_wgpu_library} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
          NO_CACHE PATHS ${tenfuse_wgpu_include}/../lib ${tenfuse_wgpu_include}/../../lib)
