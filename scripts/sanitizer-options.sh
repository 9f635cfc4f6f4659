# shellcheck shell=bash disable=SC2034
# What both sanitizer scripts run their tests with.

jobs=${JOBS:-$(getconf _NPROCESSORS_ONLN)}

# These compilers' sanitizers can crash at start under a recent kernel's address randomisation.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=(env)

export TENFUSE_TEST_SANITIZED=1
# The tests ask for more memory than there is, start threads in a child of fork, and load CUDA's
# driver, which maps the range that ASan would guard.
export ASAN_OPTIONS=allocator_may_return_null=1:protect_shadow_gap=0
export LSAN_OPTIONS="suppressions='$PWD/scripts/leaks.supp':print_suppressions=0"
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=allocator_may_return_null=1:die_after_fork=0:halt_on_error=1
