"""Memory that runs out, and sizes whose arithmetic could overflow."""

import subprocess
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def output_of(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@linux_only
@pytest.mark.unsanitized("a sanitizer needs address space and memory of its own")
def test_under_a_memory_cap_a_large_tensor_is_refused_and_a_small_op_works(tmp_path):
    code = """
import json, resource, struct, sys, tenfuse as tn
MIB = 1 << 20
header = json.dumps({"x": {"dtype": "U8", "shape": [500 * MIB], "data_offsets": [0, 500 * MIB]}})
with open(sys.argv[1], "wb") as file:
    file.truncate(file.write(struct.pack("<Q", len(header)) + header.encode()) + 500 * MIB)
tn.set_num_threads(2)
column, w = tn.ones((20_000, 1)), tn.ones(1, requires_grad=True)
tn.sum(tn.ones(MIB))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * MIB, -1))
for too_large in (
    lambda: tn.zeros(100 * MIB),
    lambda: column + column.T,
    lambda: column @ column.T,
    lambda: [tn.empty(MIB) for _ in range(100)],
    lambda: tn.sum(tn.broadcast_to(w, 100 * MIB)[:5]).backward(),
    lambda: tn.load(sys.argv[1]),
):
    try:
        too_large()
    except MemoryError as error:
        print(type(error).__name__)
    assert tn.sum(tn.ones((64, 64)) @ tn.ones((64, 64))).item() == 64**3
# Freed blocks of one size make room for another.
print(tn.empty(30 * MIB).size // MIB, tn.empty(35 * MIB).size // MIB)
"""
    assert output_of(code, tmp_path / "large") == ["OutOfMemory"] * 6 + ["30", "35"]


@linux_only
@pytest.mark.unsanitized("a sanitizer needs address space and memory of its own")
def test_tensors_that_together_exceed_the_machine_are_refused_before_they_are_touched():
    code = """
import tenfuse as tn
sizes = dict(line.split()[:2] for line in open("/proc/meminfo"))
quarter = (int(sizes["MemTotal:"]) + int(sizes["SwapTotal:"])) * 1024 // 4
try:
    [tn.empty(quarter, dtype="uint8") for _ in range(5)]
except tn.OutOfMemory:
    print(tn.sum(tn.ones(3)).item())
"""
    assert output_of(code) == ["3.0"]


@linux_only
@pytest.mark.unsanitized("a sanitizer needs address space and memory of its own")
@pytest.mark.parametrize("make", ["tn.empty(16)", "w * 2", "kept[count - 1] * 2"])
def test_small_tensors_that_have_used_up_the_memory_can_be_freed(make):
    code = f"""
import resource, tenfuse as tn
tn.set_num_threads(1)
w = tn.ones(16, requires_grad=True)
kept = [w * 2] + [None] * 500_000
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), -1))
try:
    for count in range(1, len(kept)):
        kept[count] = {make}
except MemoryError:
    del kept
    print(count > 1000, tn.sum(tn.ones(1000)).item())
"""
    assert output_of(code) == ["True", "1000.0"]
