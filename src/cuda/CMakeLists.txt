tenfuse_add_layer(cuda/runtime USES backend)
tenfuse_embed_kernels(cuda/runtime cuda *.cuh)
tenfuse_add_layer(cuda/rows USES cuda/runtime)
tenfuse_add_layer(cuda/gemm USES cuda/rows)
tenfuse_add_layer(cuda/attention USES cuda/gemm)
tenfuse_add_layer(cuda/conv USES cuda/gemm)
tenfuse_add_layer(cuda FLAT USES cuda/attention cuda/conv)

# A launcher includes the header that declares its kernel's parameters.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kernels
     ${PROJECT_BINARY_DIR}/layers/cuda_runtime/cuda/kernels SYMBOLIC)
