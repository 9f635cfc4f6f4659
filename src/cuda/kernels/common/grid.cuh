#pragma once

// Order between kernels that were launched with `Launch::overlap`. Before Hopper they do not
// overlap, and these do nothing.

// Returns once the kernels ahead on the stream have ended and their writes are visible. The
// compiler may move a read-only load (`__ldg`, `const __restrict__`) above this, so use none.
__forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel may start, up to its own wait.
__forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
