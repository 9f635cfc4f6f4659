tenfuse_add_layer(cpu USES backend PRIVATE tenfuse_highway Threads::Threads)

# The compiler must not fuse a multiply and an add by itself: it might do so in a loop's body and
# not in its tail, and an element's value would depend on where it lies.
target_compile_options(tenfuse_cpu PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math
                                           -ftree-vectorize)
# This pass of GCC's undoes the interleaving that `Pack` is for. Clang's tools see the flag too.
target_compile_options(tenfuse_cpu PRIVATE
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter$<SEMICOLON>-Wno-ignored-optimization-argument>)

# Highway includes each of these again for every instruction set.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
