"""ONNX's node tests, with its own tolerances, on every operator that `onnx_adapter` has."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from conftest import FULL

# The adapter has the newest form of each operator, and five older cases expect another.
onnx = pytest.importorskip("onnx", "1.24")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402
from onnx.backend.test.runner import Runner  # noqa: E402

from onnx_adapter import OPERATORS, Inexpressible, run, tensor_of  # noqa: E402

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
# A GPU compiles kernels for nearly every case, so it gets only these unless TENFUSE_TEST_FULL=1.
ON_A_GPU = {"Gemm", "MatMul", "Softmax", "Conv"}


def node_cases():
    """Each operator's cases. An expanded one repeats another, as a graph of simpler operators."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case for case in collect_testcases() if "_expanded" not in case.name]
    cases = {}
    for case in found:
        cases.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return cases


CASES = node_cases()


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        raise Inexpressible("tenfuse has no sequences or optionals")
    return np.asarray(value)


@functools.cache
def check_case(op, index, device):
    case = CASES[op][index]
    ((inputs, outputs),) = case.data_sets
    expected = [as_array(each) for each in outputs]
    dtypes = [tensor_of(each, device).dtype for each in expected]
    results = run(case.model, [tensor_of(as_array(each), device) for each in inputs], device)
    assert [(each.dtype, each.device.type) for each in results] == [(d, device) for d in dtypes]
    actual = [x.numpy().astype(like.dtype) for x, like in zip(results, expected, strict=True)]
    Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)


@pytest.mark.parametrize(
    ("device", "op", "index"),
    [
        pytest.param(device, op, index, id=f"{device}-{case.name.removeprefix('test_')}")
        for device in ("cpu", "cuda", "webgpu")
        for op in OPERATORS
        if device == "cpu" or FULL or op in ON_A_GPU
        for index, case in enumerate(CASES.get(op, ()))
    ],
    indirect=["device"],
)
def test_node(device, op, index):
    try:
        check_case(op, index, device)
    except Inexpressible as reason:
        pytest.skip(str(reason))


def passes(op, index):
    try:
        check_case(op, index, "cpu")
    except Inexpressible:
        return False
    return True


def test_the_manual_has_the_counts_and_names_what_is_left_out():
    page = PAGE.read_text()
    if f"`onnx` {onnx.__version__}" not in page:
        pytest.skip(f"the manual counts another version's cases than {onnx.__version__}'s")
    passed = {op: sum(passes(op, index) for index in range(len(CASES[op]))) for op in OPERATORS}
    assert all(passed.values())
    total = sum(len(CASES[op]) for op in OPERATORS)
    text = " ".join(page.split())
    assert f"**{len(OPERATORS)} of the {len(CASES)} operators**" in text
    assert f"{sum(passed.values()):,} of their {total:,} cases" in text
    left_out = page.split("## Operators that are left out")[1]
    assert set(re.findall(r"`([A-Z]\w+)`", left_out)) == CASES.keys() - OPERATORS.keys()
