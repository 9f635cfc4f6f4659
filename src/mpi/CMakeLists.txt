# A plug-in, so that the library itself loads on a machine with no MPI.
option(TENFUSE_BUILD_MPI "Build the plug-in for tenfuse::distributed, if MPI is found" ON)
if(NOT TENFUSE_BUILD_MPI)
  return()
endif()
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3 QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(STATUS "tenfuse: no MPI found, so this build cannot run under mpirun")
  return()
endif()

add_library(tenfuse_mpi SHARED transport.cpp)
target_include_directories(tenfuse_mpi PRIVATE ${PROJECT_SOURCE_DIR}/include
                           ${PROJECT_BINARY_DIR}/layers/distributed)
target_link_libraries(tenfuse_mpi PRIVATE MPI::MPI_CXX)
add_dependencies(tenfuse tenfuse_mpi)
tenfuse_install_plugin(tenfuse_mpi)
