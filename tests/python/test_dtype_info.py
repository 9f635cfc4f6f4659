"""The questions about dtypes, the constants, and NumPy's functions on tensors."""

import itertools
import math

import numpy as np
import pytest
import torch

import tenfuse as tn
from arrays import raises
from reference import name_of


@pytest.mark.parametrize("dtype", [each for each in tn.DType if each != "bool"], ids=str)
def test_limits_are_pytorchs(dtype):
    name = "finfo" if tn.is_floating(dtype) else "iinfo"
    actual, expected = getattr(tn, name)(dtype), getattr(torch, name)(getattr(torch, dtype))
    for field in actual._fields:
        assert getattr(actual, field) == getattr(expected, field), field
    assert getattr(tn, name)(tn.zeros(1, dtype=dtype)) == actual
    other = "iinfo" if name == "finfo" else "finfo"
    raises(tn.DTypeMismatch, other, lambda: getattr(tn, other)(dtype))


def test_kinds_are_numpys():
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating"]
    kinds += ["complex floating", "numeric", ("bool", "integral"), np.dtype("int8"), ()]
    for name, kind in itertools.product(["float16", "int64", "int8", "uint8", "bool"], kinds):
        assert tn.isdtype(name, kind) == np.isdtype(np.dtype(name), kind)
    assert tn.isdtype(tn.bfloat16, (tn.float32, tn.bfloat16))
    raises(tn.InvalidArgument, "isdtype", lambda: tn.isdtype("int8", "whole"))


def test_result_type_is_pytorchs():
    names = ["float64", "float16", "bfloat16", "int32", "uint8", "bool"]
    operands = [torch.ones(shape, dtype=getattr(torch, x)) for x in names for shape in ((), (1,))]
    for pair in itertools.product([*operands, True, 2, 2.5], repeat=2):
        ours = [tn.asarray(x) if torch.is_tensor(x) else x for x in pair]
        assert tn.result_type(*ours) == name_of(torch.result_type(*pair))
    assert tn.result_type(tn.int8, np.float16, np.float64(1), np.ones(2, np.int64)) == "float16"
    raises(tn.InvalidArgument, "result_type", tn.result_type)


def test_can_cast_is_numpys_within_a_kind():
    for kind in (["float16", "float32", "float64"], ["int8", "uint8", "int32", "int64"]):
        for pair in itertools.product(kind, repeat=2):
            assert tn.can_cast(*pair) == np.can_cast(*pair)
    assert not tn.can_cast(tn.ones(1), "int64") and not tn.can_cast("bfloat16", "float16")


def test_constants():
    assert (tn.e, tn.pi, tn.inf) == (math.e, math.pi, math.inf) and math.isnan(tn.nan)
    assert tn.ones(2)[tn.newaxis].shape == (1, 2)


def test_numpys_functions_take_a_tensor(device):
    values = np.arange(6).reshape(2, 3)
    x = tn.asarray(values, device=device)
    names = "sum prod mean max amax min amin all any var std argmax argmin cumsum ptp sort median"
    for function in (getattr(np, name) for name in names.split()):
        np.testing.assert_array_equal(function(x), function(values), strict=True)
        np.testing.assert_array_equal(function(a=x, axis=1), function(values, axis=1), strict=True)
    assert np.sum(x, where=values > 2, dtype=np.float32, initial=1) == 13
    assert np.concatenate([x, values]).shape == (4, 3) and np.reshape(x, 6).shape == (6,)
    with pytest.raises(TypeError):
        np.copyto(x, values)
