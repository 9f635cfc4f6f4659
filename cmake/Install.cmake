# What `cmake --install` lays down. A wheel takes the component `python`, which has the library and
# the command inside the package.

if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR tenfuse/bin)
  set(CMAKE_INSTALL_LIBDIR tenfuse/lib)
  set(tenfuse_runtime python)
else()
  set(tenfuse_runtime runtime)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/Licenses.cmake)

if(SKBUILD)
  set(tenfuse_license_folder tenfuse/licenses)
else()
  set(tenfuse_license_folder ${CMAKE_INSTALL_DATAROOTDIR}/licenses/tenfuse)
endif()

if(APPLE)
  set(tenfuse_origin @loader_path)
else()
  set(tenfuse_origin $ORIGIN)
endif()

# The libraries that come with tenfuse have a folder of their own, and replace nobody else's copy.
set(tenfuse_plugin_folder ${CMAKE_INSTALL_LIBDIR}/tenfuse)

function(tenfuse_install_plugin target)
  if(TENFUSE_INSTALL)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH ${tenfuse_origin}/..
                          INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${target} DESTINATION ${tenfuse_plugin_folder} COMPONENT ${tenfuse_runtime})
  endif()
endfunction()

function(tenfuse_install_package)
  install(TARGETS tenfuse EXPORT tenfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
          LIBRARY COMPONENT ${tenfuse_runtime} NAMELINK_COMPONENT development)
  install(PROGRAMS ${TENFUSE_MINIZ_LIBRARY} DESTINATION ${tenfuse_plugin_folder}
          COMPONENT ${tenfuse_runtime})
  if(TENFUSE_WGPU_LIBRARY)
    install(PROGRAMS ${TENFUSE_WGPU_LIBRARY} DESTINATION ${tenfuse_plugin_folder}
            COMPONENT ${tenfuse_runtime})
  endif()
  if(TENFUSE_BUILD_CLI)
    file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(tenfuse_cli PROPERTIES INSTALL_RPATH ${tenfuse_origin}/${to_library})
    install(TARGETS tenfuse_cli RUNTIME COMPONENT ${tenfuse_runtime})
  endif()
  tenfuse_install_licenses()

  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tenfuse TYPE INCLUDE)

  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tenfuse)
  set(version_file ${PROJECT_BINARY_DIR}/tenfuse-config-version.cmake)
  write_basic_package_version_file(${version_file} COMPATIBILITY SameMinorVersion)
  install(EXPORT tenfuse NAMESPACE tenfuse:: FILE tenfuse-config.cmake DESTINATION ${package})
  install(FILES ${version_file} DESTINATION ${package})

  file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${PROJECT_SOURCE_DIR}/cmake/tenfuse.pc.in ${PROJECT_BINARY_DIR}/tenfuse.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/tenfuse.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
