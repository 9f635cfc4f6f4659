# Installs the licences of the code that is compiled in or shipped, a folder for each project. Each
# text comes from the same place as the code did.

# An install that lacks a text works, but is not fit to pass on, and says so.
function(tenfuse_install_license name)
  if(ARGN)
    install(FILES ${ARGN} DESTINATION ${tenfuse_license_folder}/${name} COMPONENT ${tenfuse_runtime})
  else()
    install(CODE "message(WARNING \"The licence of ${name} was not found beside its code. Add it to \
${tenfuse_license_folder}/${name} before you distribute this build.\")" COMPONENT ${tenfuse_runtime})
  endif()
endfunction()

# For the `dependency` of Dependencies.cmake, which conda-forge calls `name` and Debian DEBIAN. URLS
# are for a release on GitHub whose archive has no licence.
function(tenfuse_install_dependency_license dependency name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DEBIAN" "URLS")
  FetchContent_GetProperties(tenfuse_${dependency} SOURCE_DIR release)
  if(release)
    foreach(url IN LISTS arg_URLS)
      get_filename_component(file ${url} NAME)
      tenfuse_download(${url} ${PROJECT_BINARY_DIR}/downloads/${name}/${file} failure)
    endforeach()
    file(GLOB files ${release}/LICENSE* ${PROJECT_BINARY_DIR}/downloads/${name}/LICENSE*)
  else()
    list(GET tenfuse_${dependency}_include 0 folder)
    get_filename_component(prefix ${folder} DIRECTORY)
    file(GLOB files ${prefix}/share/licenses/${name}/* ${prefix}/share/doc/${arg_DEBIAN}/copyright)
    if(NOT files)
      tenfuse_conda_licenses(${prefix} ${name} files)
    endif()
  endif()
  tenfuse_install_license(${name} ${files})
endfunction()

function(tenfuse_install_licenses)
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${tenfuse_license_folder}
          COMPONENT ${tenfuse_runtime})
  tenfuse_install_dependency_license(highway libhwy DEBIAN libhwy-dev)
  tenfuse_install_dependency_license(json nlohmann_json DEBIAN nlohmann-json3-dev)
  if(TENFUSE_BUILD_CLI)
    tenfuse_install_dependency_license(cli11 cli11 DEBIAN libcli11-dev)
  endif()
  if(TENFUSE_BUILD_GPU)
    set(wgpu https://github.com/gfx-rs/wgpu-native/raw/${tenfuse_wgpu_release})
    tenfuse_install_dependency_license(wgpu wgpu-native
      URLS ${wgpu}/LICENSE.APACHE ${wgpu}/LICENSE.MIT)
    tenfuse_install_dependency_license(wgpu webgpu-headers
      URLS https://github.com/webgpu-native/webgpu-headers/raw/bac5208/LICENSE)
  endif()
endfunction()

# What the Python extension adds. Call it once the extension's target is defined.
function(tenfuse_install_extension_licenses)
  tenfuse_install_dependency_license(dlpack dlpack DEBIAN libdlpack-dev)
  file(GLOB files ${NB_DIR}/LICENSE ${NB_DIR}/../nanobind-*.dist-info/licenses/*)
  tenfuse_install_license(nanobind ${files})

  # nanobind has only the headers of robin-map. Each opens with the whole licence.
  get_target_property(folder tsl::robin_map INTERFACE_INCLUDE_DIRECTORIES)
  file(READ ${folder}/tsl/robin_map.h text)
  string(FIND "${text}" "#ifndef" length)
  string(SUBSTRING "${text}" 0 ${length} text)
  file(WRITE ${PROJECT_BINARY_DIR}/robin-map/LICENSE "${text}")
  tenfuse_install_license(robin-map ${PROJECT_BINARY_DIR}/robin-map/LICENSE)
endfunction()
