"""Arrays in and out: asarray, NumPy and DLPack."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import tenfuse as tn

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-2],
    "offset": lambda x: x[1:, 1:],
    "broadcast": lambda x: np.broadcast_to(x[0], (3, 6)),
    "no axes": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(1.5, "float32"), ([[1, 2]], "int64"), ([True], "bool"), ([1, 2.5], "float32")],
        *[([], "float32"), (np.float64(0.1), "float64"), (np.ones(2, np.uint8), "uint8")],
        *[(torch.ones(2, dtype=torch.bfloat16), "bfloat16"), (range(3), "int64")],
    ],
    ids=repr,
)
def test_asarray_infers_the_dtype(value, dtype):
    x = tn.asarray(value)
    assert x.dtype == dtype
    assert x.tolist() == (value if torch.is_tensor(value) else np.asarray(value)).tolist()


def test_asarray_rounds_once_and_reads_what_dlpack_cannot(device):
    assert tn.asarray([0.1], "float64").item() == 0.1
    assert tn.asarray([0.5], device=device).tolist() == [0.5]
    assert tn.asarray(np.array([300], np.int16), "int32", device).tolist() == [300]
    unaligned = np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1)
    field = np.array([(1, 2.5)] * 3, dtype=[("a", "u1"), ("b", "f4")])["b"]
    for array in (VALUES.astype(">f4"), unaligned, field):
        assert tn.asarray(array, device=device).tolist() == array.tolist()


def test_pythons_numbers_never_wrap_around():
    assert tn.asarray([-128, 127.5], "int8").tolist() == [-128, 127]
    assert tn.asarray([-(2**63), 2**63 - 1], "int64").tolist() == [-(2**63), 2**63 - 1]
    for value, dtype in (([256], "uint8"), (-1, "uint8"), (2**63, "int64"), ([np.nan], "int32")):
        with pytest.raises(tn.InvalidArgument, match="does not fit"):
            tn.asarray(value, dtype)
    with pytest.raises(tn.InvalidArgument, match="does not fit"):
        tn.zeros(2, dtype="int8")[:] = [1, 300]


def test_asarray_copies_an_array_unless_told_not_to():
    array = VALUES.copy()
    copied, shared = tn.asarray(array), tn.asarray(array, copy=False)
    array[0, 0] = 9
    assert (copied[0, 0].item(), shared[0, 0].item()) == (0, 9)
    assert tn.asarray(copied) is copied
    assert tn.asarray(copied, requires_grad=True).requires_grad and not copied.requires_grad
    for value, dtype in (([1], None), (array, "int32")):
        with pytest.raises(tn.InvalidArgument, match="copy"):
            tn.asarray(value, dtype, copy=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_is_shared_both_ways(layout):
    array = LAYOUTS[layout](VALUES.copy())
    x = tn.from_dlpack(array)
    assert x.data_ptr() == array.ctypes.data
    assert (x + 0).tolist() == array.tolist()
    for back in (x.numpy(), np.asarray(x), np.from_dlpack(x, copy=False)):
        assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)


def test_numpy_cannot_change_what_backward_reads():
    x = tn.ones(2, requires_grad=True)
    x.numpy()[0] = 5
    np.array(x.detach())[1] = 5
    assert x.tolist() == [1, 1] and np.asarray(x, np.int8).dtype == np.int8


@pytest.mark.parametrize("dtype", tn.DType)
def test_pytorch_is_shared_both_ways(dtype, torch_device):
    source = torch.arange(12, device=torch_device).reshape(3, 4).to(getattr(torch, dtype)).T[1:]
    x = tn.from_dlpack(source)
    back = torch.from_dlpack(x)
    assert (x.dtype, x.device.type, x.data_ptr()) == (dtype, torch_device, source.data_ptr())
    assert (back.dtype, back.stride(), back.data_ptr()) == (source.dtype, (1, 4), x.data_ptr())
    assert x.tolist() == source.float().tolist()


def test_pytorch_gets_a_copy_of_a_reversed_view_and_empty_tensors_pass():
    assert torch.from_dlpack(tn.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert torch.from_dlpack(tn.from_dlpack(torch.ones(0, 3))).shape == (0, 3)


def test_read_only_memory_is_never_written():
    array = VALUES.copy()
    array.flags.writeable = False
    x = tn.from_dlpack(array)
    for write in (
        lambda: x.__setitem__(0, 1),
        lambda: x.T.__iadd__(1),
        lambda: tn.gemm(VALUES, np.eye(6, dtype=np.float32) * 2, out=array),
    ):
        with pytest.raises(tn.InvalidArgument, match="read-only"):
            write()
    assert not x.numpy().flags.writeable
    torch.from_dlpack(x.__dlpack__()).zero_()
    np.testing.assert_array_equal(array, VALUES)


def test_memory_lives_as_long_as_either_side():
    array = VALUES.copy()
    alive = weakref.ref(array)
    view = tn.from_dlpack(array)[1]
    del array
    gc.collect()
    assert alive() is not None and view.tolist() == VALUES[1].tolist()
    del view
    assert alive() is None

    before = tn.stats().live_bytes
    shared, unused = np.from_dlpack(tn.ones(1000)), tn.ones(1000).__dlpack__(max_version=(1, 0))
    tn.zeros(1000)
    assert shared.sum() == 1000 and tn.stats().live_bytes > before
    del shared, unused
    assert tn.stats().live_bytes == before


def test_a_capsule_serves_once():
    capsule = VALUES.__dlpack__()
    assert tn.from_dlpack(capsule).shape == (4, 6)
    with pytest.raises(tn.InvalidArgument, match="used already"):
        tn.from_dlpack(capsule)


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        *[("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)],
        *[("dtype", ctypes.c_uint8 * 4), ("shape", ctypes.POINTER(ctypes.c_int64))],
        *[("strides", ctypes.c_void_p), ("byte_offset", ctypes.c_uint64)],
        *[("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p)],
    )


class OldProducer:
    """Knows no DLPack 1.0, leaves the strides null, and uses the byte offset."""

    NAME = b"dltensor"

    def __init__(self, **fields):
        self.shape = (ctypes.c_int64 * 2)(2, 3)
        defaults = {"data": VALUES.ctypes.data, "device": (1, 0), "ndim": 2, "byte_offset": 8}
        self.tensor = DLManagedTensor(dtype=(2, 32, 1, 0), shape=self.shape, **defaults | fields)

    def __dlpack_device__(self):
        return tuple(self.tensor.device)

    def __dlpack__(self, stream=None):
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self.tensor), self.NAME, None)


def test_an_old_producer_is_understood():
    producer = OldProducer()
    assert tn.from_dlpack(producer).tolist() == [[2, 3, 4], [5, 6, 7]]


@pytest.mark.parametrize(
    "fields", [{"data": None}, {"device": (7, 0)}, {"ndim": 13}, {"byte_offset": 1}], ids=str
)
def test_memory_that_cannot_be_used_is_refused(fields):
    producer = OldProducer(**fields)
    with pytest.raises(tn.InvalidArgument, match="from_dlpack"):
        tn.from_dlpack(producer)


class Producer:
    """Says that it is on `device`, and records what it is asked for."""

    def __init__(self, device, copies=True):
        self.device, self.copies, self.array = device, copies, VALUES.copy()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.asked = {"stream": stream, "dl_device": dl_device, "copy": copy}
        if (dl_device or self.device) != (1, 0) or (copy and not self.copies):
            raise BufferError("cannot export that")
        return self.array.__dlpack__(max_version=max_version, copy=copy)


@pytest.mark.parametrize("copy", [None, False, True])
def test_the_producer_is_told_whether_to_copy(copy):
    x = tn.from_dlpack(producer := Producer((1, 0)), copy=copy)
    assert producer.asked["copy"] is copy and x.tolist() == VALUES.tolist()
    assert (x.data_ptr() == producer.array.ctypes.data) == (not copy)


def test_a_copy_is_made_for_a_producer_that_makes_none():
    for producer in (Producer((1, 0), copies=False), OldProducer()):
        x = tn.from_dlpack(producer, copy=True)
        x[...] = -1
        assert tn.from_dlpack(producer).min().item() >= 0


@pytest.mark.parametrize("source", [2, 8, 10], ids=["CUDA", "Metal", "ROCm"])
def test_the_producer_is_asked_for_the_cpu(source):
    producer = Producer((source, 0))
    assert tn.from_dlpack(producer, device="cpu").tolist() == VALUES.tolist()
    assert producer.asked == {"stream": None, "dl_device": (1, 0), "copy": None}
    with pytest.raises(tn.InvalidArgument, match="needs a copy"):
        tn.from_dlpack(producer, device="cpu", copy=False)


def test_pytorch_gives_a_copy_on_any_device(torch_device):
    source = torch.arange(6.0, device=torch_device)
    for device in ("cpu", torch_device):
        x = tn.from_dlpack(source, device=device, copy=True)
        x += 1
        assert (x.device.type, x.tolist()) == (device, (source + 1).tolist())


def test_a_consumer_may_ask_for_the_cpu(device):
    x = tn.asarray(VALUES, device=device)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES)
    if device != "cpu":
        with pytest.raises(BufferError):
            x.__dlpack__(dl_device=(1, 0), copy=False)


def keep_busy():
    torch.cuda._sleep(100_000_000)


def test_ops_wait_for_a_producer_on_another_stream(cuda):
    source = torch.zeros(1024, device=cuda)
    (tn.from_dlpack(source) * 2).sum().item()  # Compiling the kernels would hide a missing wait.
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        source.fill_(1)
        x = tn.from_dlpack(source)
    assert (x * 2).sum().item() == 2048


def test_ops_run_on_the_callers_stream_and_a_consumer_waits_for_them(cuda):
    source, side = torch.zeros(1024, device=cuda), torch.cuda.Stream()
    x = tn.from_dlpack(source)
    torch.from_dlpack(x * 2).sum().item()
    with torch.cuda.stream(side):
        keep_busy()
        source.fill_(1)
    with tn.stream(side):
        y = x * 2
        doubled = torch.from_dlpack(y)
    assert doubled.sum().item() == 2048


def test_streams_nest_and_are_checked():
    with tn.stream(0), tn.stream(0):
        assert tn.ones(2).sum().item() == 2
    with pytest.raises(TypeError, match="CUDA stream"), tn.stream("default"):
        pass


def test_a_lazily_negated_tensor_keeps_its_sign():
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert tn.from_dlpack(negated).numpy().tolist() == [-2, 4]
    assert tn.asarray(negated).numpy().tolist() == [-2, 4]
    with pytest.raises(tn.InvalidArgument, match="needs a copy"):
        tn.from_dlpack(negated, copy=False)
