tenfuse_add_layer(cuda USES backend)
tenfuse_embed_kernels(cuda *.cuh)
