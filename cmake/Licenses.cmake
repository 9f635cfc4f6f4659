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

# For a package of Dependencies.cmake.
function(tenfuse_install_dependency_license package)
  file(GLOB files ${TENFUSE_DEPS_PREFIX}/share/licenses/${package}/*)
  tenfuse_install_license(${package} ${files})
endfunction()

function(tenfuse_install_licenses)
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${tenfuse_license_folder}
          COMPONENT ${tenfuse_runtime})
  tenfuse_install_dependency_license(libhwy)
  tenfuse_install_dependency_license(nlohmann_json)
  tenfuse_install_dependency_license(miniz)
  if(TENFUSE_BUILD_CLI)
    tenfuse_install_dependency_license(cli11)
  endif()
  if(TENFUSE_BUILD_GPU)
    tenfuse_install_dependency_license(wgpu-native)
    tenfuse_install_dependency_license(webgpu-headers)
  endif()
endfunction()

# What the Python extension adds. Call it once the extension's target is defined.
function(tenfuse_install_extension_licenses)
  tenfuse_install_dependency_license(dlpack)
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
