# Stands in for NVIDIA's driver and NVRTC, for a command that is started by cuda-emulator/run.
find_program(TENFUSE_EMULATOR_COMPILER g++)
if(NOT TENFUSE_EMULATOR_COMPILER OR NOT CMAKE_SYSTEM MATCHES "^Linux"
   OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_custom_target(test_emulator
    COMMAND ${CMAKE_COMMAND} -E echo "Skipped: the CUDA emulator needs g++ on x86-64 Linux.")
  return()
endif()

set(folder ${PROJECT_BINARY_DIR}/cuda-emulator)
add_library(cuda_emulator MODULE EXCLUDE_FROM_ALL blocks.cpp compiler.cpp driver.cpp)
target_compile_features(cuda_emulator PRIVATE cxx_std_20)
target_include_directories(cuda_emulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(cuda_emulator PRIVATE
  TENFUSE_EMULATOR_COMPILER="${TENFUSE_EMULATOR_COMPILER}"
  TENFUSE_EMULATOR_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/device"
  TENFUSE_EMULATOR_KERNELS="${folder}/kernels")
target_link_libraries(cuda_emulator PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(cuda_emulator PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder} CXX_VISIBILITY_PRESET default)
configure_file(run.sh ${folder}/run COPYONLY)
file(CREATE_LINK libcuda.so.1 ${folder}/libnvrtc.so.12 SYMBOLIC)

# These need streams that run beside the host, a limit on memory, or a GPU's speed.
string(JOIN ":" left_out *.WorkGoesOnTheCallersStream* *.AConsumerStream* *.FillingTheGpu*
       *.HundredRuns* *.ThreadsWithStreams* *.EveryDTypeHasAPeak)
add_custom_target(test_emulator USES_TERMINAL
  COMMAND ${folder}/run $<TARGET_FILE:conformance_test> --gtest_brief=1
  COMMAND ${folder}/run $<TARGET_FILE:cuda_test> --gtest_brief=1 --gtest_filter=Gpu*-${left_out}
  VERBATIM)
add_dependencies(test_emulator cuda_emulator conformance_test cuda_test)
