import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import tenfuse as tn

FULL = os.environ.get("TENFUSE_TEST_FULL") == "1"
SANITIZED = os.environ.get("TENFUSE_TEST_SANITIZED") == "1"
SEED = os.environ.get("TENFUSE_TEST_SEED")
# A test with more cases than this on WebGPU is a sweep, of which a seed picks one in SAMPLE_EVERY.
SWEEP_CASES = 6
SAMPLE_EVERY = 3
# SciPy reads this when it is first imported.
os.environ["SCIPY_ARRAY_API"] = "1"


def available(name):
    chosen = os.environ.get("TENFUSE_TEST_DEVICES")
    if chosen and name not in chosen.split(","):
        pytest.skip(f"TENFUSE_TEST_DEVICES leaves out {name}")
    try:
        tn.synchronize(name)
    except tn.BackendUnavailable as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def device(request):
    """Each of tenfuse's backends, none of which may fall back to the CPU."""
    name = available(request.param)
    before = tn.stats().cpu_fallbacks
    yield name
    assert tn.stats().cpu_fallbacks <= before


@pytest.fixture(params=["cpu", "cuda"])
def invariant_device(request):
    """Each device that has batch-invariant kernels."""
    return available(request.param)


@pytest.fixture
def cuda(monkeypatch):
    available("cuda")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA device")
    # Else fuse_modules would leave tensors of a test's size to PyTorch.
    monkeypatch.setattr("tenfuse.torch._guards.LEAST_CUDA_ELEMENTS", 0)
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    """Each device that tenfuse shares with PyTorch."""
    return available("cpu") if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture(scope="session")
def build_folder():
    folder = Path(os.environ.get("TENFUSE_BUILD_DIR", Path(tn._core.__file__).parents[2]))
    if not (folder / "CMakeCache.txt").exists():
        pytest.skip("needs the C++ build: set TENFUSE_BUILD_DIR")
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    tn.manual_seed(0)


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with TENFUSE_TEST_FULL=1")
    config.addinivalue_line("markers", "unsanitized(reason): cannot run under a sanitizer")
    # These tensors are tiny, and PyTorch's spinning workers would only slow them down.
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    """Nearly each case on WebGPU compiles shaders, which is slow on a software driver."""
    if FULL or not SEED:
        return
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "webgpu":
            tests[item.function].append(item)
    left_out = {
        case
        for cases in tests.values()
        if len(cases) > SWEEP_CASES
        for index, case in enumerate(cases)
        if (index + int(SEED)) % SAMPLE_EVERY
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not FULL:
        pytest.skip("a long test: set TENFUSE_TEST_FULL=1")
    if SANITIZED and (marker := item.get_closest_marker("unsanitized")):
        pytest.skip(f"under a sanitizer: {marker.args[0]}")
