# The package is assembled in this folder of the build tree, so PYTHONPATH=build/release/python
# imports it. A wheel holds the same layout: the sources, the extension, lib/ and bin/.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/tenfuse)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(tenfuse_extension NB_SUPPRESS_WARNINGS NB_DOMAIN tenfuse ${sources})
target_link_libraries(tenfuse_extension PRIVATE tenfuse tenfuse_dlpack ${CMAKE_DL_LIBS})
set_target_properties(tenfuse_extension PROPERTIES OUTPUT_NAME _core
                      LIBRARY_OUTPUT_DIRECTORY $<1:${package}>)

# Links, so that an edit to the sources needs no build.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tenfuse
     tenfuse/*.py tenfuse/py.typed)
file(GLOB_RECURSE earlier_links ${package}/*.py)
file(REMOVE ${package}/py.typed ${earlier_links})
foreach(module IN LISTS modules)
  get_filename_component(folder ${package}/${module} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tenfuse/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)

# Python cannot import a sanitized extension unless the sanitizer is loaded first.
if(TENFUSE_SANITIZE)
  add_custom_target(tenfuse_python ALL DEPENDS tenfuse_extension)
else()
  nanobind_add_stub(tenfuse_python MODULE tenfuse._core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE
                    PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
                    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS tenfuse_extension)
endif()

if(SKBUILD)
  set_target_properties(tenfuse_extension PROPERTIES INSTALL_RPATH ${tenfuse_origin}/lib)
  install(TARGETS tenfuse_extension LIBRARY DESTINATION tenfuse COMPONENT python)
  install(FILES ${package}/_core.pyi DESTINATION tenfuse COMPONENT python)
  tenfuse_install_extension_licenses()
endif()

if(TENFUSE_BUILD_TESTS)
  # A file's tests share its fixtures, so they stay with one worker.
  add_test(NAME python COMMAND ${Python_EXECUTABLE} -m pytest -q --numprocesses=auto
                               --maxprocesses=8 --dist=loadfile
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set(environment PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR} TENFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}
                  CXX=${CMAKE_CXX_COMPILER})
  if(TENFUSE_SANITIZE)
    list(APPEND environment ${tenfuse_python_sanitizer})
  endif()
  # The longest test starts first.
  set_tests_properties(python PROPERTIES ENVIRONMENT "${environment}" COST 1000)
endif()
