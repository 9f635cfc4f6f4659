tenfuse_test_program(conformance tenfuse_test_support tenfuse)

# The program exits with 77 when it can run no test: the device or the instruction set is absent.
function(tenfuse_add_conformance name device)
  add_test(NAME conformance.${name}
           COMMAND conformance_test --gtest_brief=1 --gtest_filter=*/${device}*)
  # The padding keeps glibc from paging in each of the references' large arrays afresh.
  set(environment MALLOC_TOP_PAD_=268435456 ${ARGN})
  set_tests_properties(conformance.${name} PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "${environment}")
endfunction()

foreach(isa IN ITEMS scalar avx2 avx512 amx neon)
  tenfuse_add_conformance(cpu.${isa} cpu TENFUSE_CPU_ISA=${isa})
endforeach()
tenfuse_add_conformance(cuda cuda)
foreach(arch IN ITEMS sm80 sm89)
  tenfuse_add_conformance(cuda.${arch} cuda TENFUSE_CUDA_ARCH=${arch})
endforeach()
tenfuse_add_conformance(webgpu webgpu)
