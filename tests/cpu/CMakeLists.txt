tenfuse_test_program(cpu tenfuse_test_support tenfuse_internal)

add_test(NAME cpu COMMAND cpu_test --gtest_brief=1 --gtest_filter=-*Kernel*)
# The program exits with 77 when the processor lacks the instruction set.
foreach(isa IN ITEMS scalar avx2 avx512 amx neon)
  add_test(NAME cpu.${isa} COMMAND cpu_test --gtest_brief=1 --gtest_filter=*Kernel*)
  set_tests_properties(cpu.${isa} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT TENFUSE_CPU_ISA=${isa})
endforeach()
