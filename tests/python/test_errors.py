"""Bad input raises, and never ends the process."""

import builtins
import inspect
import pickle
import random

import numpy as np
import pytest
import torch

import tenfuse as tn

X = tn.ones((2, 3))


def recursive_list():
    values = []
    values.append(values)
    return values


CASES = {
    "inner sizes": (lambda: X @ X, tn.ShapeMismatch, ValueError, "matmul.*3 rows"),
    "broadcast": (lambda: X + X.T, tn.BroadcastIncompatible, ValueError, "add"),
    "dtypes": (lambda: X @ X.T.astype("float16"), tn.DTypeMismatch, TypeError, "matmul"),
    "axis": (lambda: tn.sum(X, axis=2), tn.InvalidArgument, ValueError, "sum"),
    "index": (lambda: tn.index_select(X, 0, tn.asarray([2])), tn.IndexOutOfRange, IndexError, "2"),
    "activation": (
        lambda: tn.linear(X, X, None, "elu"),
        tn.InvalidArgument,
        ValueError,
        "gelu_tanh",
    ),
    "device name": (lambda: X.to("tpu"), tn.InvalidArgument, ValueError, "tpu"),
    "absent device": (lambda: X.to("cuda:99"), tn.BackendUnavailable, RuntimeError, "cuda"),
    "huge": (lambda: tn.empty((2**25, 2**25)), tn.OutOfMemory, MemoryError, "bytes|iB"),
    "overflow": (lambda: tn.zeros((2**40, 2**40)), tn.InvalidArgument, ValueError, "."),
    "beyond 64 bits": (lambda: tn.zeros(10**30), tn.InvalidArgument, ValueError, "64 bits"),
    "huge number": (lambda: X + 10**30, tn.InvalidArgument, ValueError, "64 bits"),
    "negative size": (lambda: tn.zeros((-1, 2)), tn.InvalidArgument, ValueError, "-1"),
    "rank": (lambda: tn.zeros([1] * 13), tn.InvalidArgument, ValueError, "12"),
    "array's rank": (lambda: tn.asarray(np.ones([1] * 13)), tn.InvalidArgument, ValueError, "12"),
    "ragged": (lambda: tn.asarray([[1, 2], [3]]), tn.InvalidArgument, ValueError, "ragged"),
    "recursive": (lambda: tn.asarray(recursive_list()), tn.InvalidArgument, ValueError, "deep"),
    "complex": (lambda: tn.asarray([1j]), tn.DTypeMismatch, TypeError, "complex128.*float32"),
    "strings": (lambda: tn.asarray(["a"]), tn.DTypeMismatch, TypeError, "str"),
    "None": (lambda: tn.asarray(None), tn.DTypeMismatch, TypeError, "object"),
    "int16": (lambda: tn.from_dlpack(np.ones(2, "i2")), tn.DTypeMismatch, TypeError, "16 bits"),
    "dtype name": (lambda: tn.zeros(1, dtype="float7"), tn.InvalidArgument, ValueError, "float7"),
    "dtype object": (lambda: tn.zeros(1, dtype=np.int16), tn.DTypeMismatch, TypeError, "int16"),
    "list": (lambda: tn.exp([1.0]), TypeError, TypeError, "exp.*got list.*asarray"),
    "torch": (lambda: tn.linear(torch.ones(3), X), TypeError, TypeError, "tenfuse.torch"),
    "float size": (lambda: tn.zeros((2.0,)), TypeError, TypeError, "zeros.*integer.*float"),
    "operator": (lambda: X + "a", TypeError, TypeError, "unsupported operand"),
    "no dlpack": (lambda: tn.from_dlpack([1]), TypeError, TypeError, "asarray"),
    "constructor": (lambda: tn.Tensor(), TypeError, TypeError, "constructor"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_error_is_typed_and_names_the_cause(case):
    call, error, builtin, text = CASES[case]
    with pytest.raises(error, match=text) as caught:
        call()
    assert isinstance(caught.value, builtin)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)


def test_operands_on_two_devices(device):
    if device != "cpu":
        with pytest.raises(tn.DeviceMismatch, match=device):
            X + X.to(device)
    assert (X.to(device) + X.to(device)).device.type == device


def test_a_damaged_pickle_is_refused():
    rebuild, (data, *rest) = X.__reduce__()
    with pytest.raises(tn.FormatError):
        rebuild(data[:-4], *rest)


def hostile_values():
    huge = tn.broadcast_to(tn.ones(()), (0, 2**28, 2**28))
    tensors = [tn.ones((2, 2)), tn.ones(2), tn.ones(()), tn.zeros((0, 2)), tn.arange(2), huge]
    tensors += [tn.ones((2, 2), dtype=dtype) for dtype in ("bool", "int8", "float8_e5m2")]
    tensors += [tn.ones((2, 2), requires_grad=True), np.ones((2, 2)), tn.Tensor.__new__(tn.Tensor)]
    numbers = [0, 1, -1, 2, 2**63 - 1, -(2**63), 10**30, 1.5, float("nan"), float("inf"), True]
    others = [None, "", "relu", "float32", "cpu", "sum", "\ud800", b"x", (), (2, 2), (-1,), [None]]
    others += [(2**62, 4), {}, {"a": None}, object(), slice(None), ..., lambda x: x, tn.Tensor]
    return tensors * 3 + numbers + others


# These change the process or its files, or take long, whatever their arguments.
LEFT_OUT = {"save", "check_writable", "add_library_directory", "measure_peak_flops", "stream"}
LEFT_OUT |= {"set_num_threads", "set_grad_enabled", "set_allow_tf32", "registered_devices"}
LEFT_OUT |= {"set_allow_int8_activations", "set_batch_invariant"}
LEFT_OUT |= {"best_device", "device_reports", "capture"}


def public_callables():
    for namespace in (tn, tn.nn, tn.optim, tn.scalar_op):
        for name, value in list(vars(namespace).items()):
            is_error = inspect.isclass(value) and issubclass(value, builtins.Exception)
            if callable(value) and name[0] != "_" and name not in LEFT_OUT and not is_error:
                yield value
    for name, value in list(vars(tn.Tensor).items()):
        if name not in ("__new__", "__init__"):
            yield from filter(
                callable, [value, getattr(value, "fget", 0), getattr(value, "fset", 0)]
            )


@pytest.mark.filterwarnings("ignore")
def test_no_call_ends_the_process():
    rng, values, outcomes = random.Random(0), hostile_values(), {"returned": 0, "raised": 0}
    for function in public_callables():
        for _ in range(250):
            try:
                function(*rng.choices(values, k=rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 5])))
                outcomes["returned"] += 1
            except (tn.Error, TypeError, ValueError, AttributeError, LookupError, OverflowError):
                outcomes["raised"] += 1
    assert min(outcomes.values()) > 1000


@pytest.mark.parametrize("name", ["abs", "positive", "square", "logical_not", "add", "topk"])
def test_none_is_refused_in_the_functions_own_name(name):
    arguments = [tn.ones(2), None] if name in ("add", "topk") else [None]
    with pytest.raises((TypeError, tn.InvalidArgument), match=f"^{name}: "):
        getattr(tn, name)(*arguments)
