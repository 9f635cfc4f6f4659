tenfuse_test_program(conformance tenfuse_test_support tenfuse)

# The program exits with 77 when it can run no test: the device or the instruction set is absent.
# Given a seed, it runs one in `every` of the tests.
function(tenfuse_add_conformance name device every)
  add_test(NAME conformance.${name}
           COMMAND ${PROJECT_SOURCE_DIR}/scripts/sample.sh ${every} 1
                   $<TARGET_FILE:conformance_test> --gtest_brief=1 --gtest_filter=*/${device}*)
  # The padding keeps glibc from paging in each of the references' large arrays afresh.
  set(environment MALLOC_TOP_PAD_=268435456 ${ARGN})
  set_tests_properties(conformance.${name} PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "${environment}")
endfunction()

tenfuse_add_conformance(cpu.scalar cpu 3 TENFUSE_CPU_ISA=scalar)
foreach(isa IN ITEMS avx2 avx512 amx neon)
  tenfuse_add_conformance(cpu.${isa} cpu 1 TENFUSE_CPU_ISA=${isa})
endforeach()
tenfuse_add_conformance(cuda cuda 1)
foreach(arch IN ITEMS sm80 sm89)
  tenfuse_add_conformance(cuda.${arch} cuda 3 TENFUSE_CUDA_ARCH=${arch})
endforeach()
tenfuse_add_conformance(webgpu webgpu 3)
