"""What users stored with version 0.1.0 loads, and its runs go on as they would have then."""

import importlib
import pickle
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import tenfuse as tn
from processes import ROOT, run

FIXTURES = ROOT / "tests" / "fixtures"
STORED = FIXTURES / "0.1.0"
sys.path.append(str(FIXTURES))
runs = importlib.import_module("runs")


def assert_close(actual, expected, atol=1e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(np.asarray(actual[key]), value, 1e-5, atol, err_msg=key)


def test_tensors_of_every_dtype_keep_their_values():
    every = {str(dtype): dtype for dtype in tn.DType}
    for_numpy = {"float64", "float32", "float16", "int64", "int32", "int8", "uint8", "bool"}
    for tensors, names in [
        (tn.load(STORED / "dtypes.safetensors"), for_numpy | {"bfloat16", "float8_e4m3fn"}),
        (pickle.loads((STORED / "tensors.pickle").read_bytes()), for_numpy | {"float8_e5m2"}),
        (tn.load(STORED / "plain.npz"), for_numpy),
        (tn.load(STORED / "compressed.npz"), for_numpy),
        ({"float32": tn.load(STORED / "float32.npy")}, {"float32"}),
    ]:
        assert names <= tensors.keys()
        for name, x in tensors.items():
            values = [[0, 1, 1], [1, 1, 1]] if name == "bool" else [[0, 1, 2], [3, 4, 5]]
            assert (x.dtype, x.tolist()) == (every[name], values)
    assert tn.load_metadata(STORED / "dtypes.safetensors") == {"note": "kept"}


@pytest.mark.parametrize(
    "name", ["model.safetensors", "sharded.safetensors.index.json", "model.npz", "model.pickle"]
)
def test_a_model_gives_the_outputs_that_it_gave(name):
    if name.endswith(".pickle"):
        model = pickle.loads((STORED / name).read_bytes())
    else:
        model = runs.make_model().eval()
        model.load_state_dict(tn.load(STORED / name))
    assert_close(model.state_dict(), load_file(STORED / "model.safetensors"), atol=0)
    assert [p.requires_grad for p in model.parameters()] == [True] * 5
    expected = load_file(STORED / "model.expected.safetensors")
    np.testing.assert_allclose(model(tn.asarray(expected["x"])).numpy(), expected["y"], atol=1e-6)


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_resumed_run_goes_on_as_it_would_have(name, order):
    parts = runs.make_parts(name)
    state = tn.load(STORED / "runs" / f"{name}.safetensors")
    tn.set_rng_state(state["random"])
    for prefix, part in order(parts.items()):
        own = {key.split("/")[1]: x for key, x in state.items() if key.startswith(f"{prefix}/")}
        part.load_state_dict(own)
    expected = load_file(STORED / "runs" / f"{name}.expected.safetensors")
    assert_close(runs.train(parts, runs.STEPS_AFTER), expected)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-5), ("float16", 5e-3)])
def test_the_command_resumes_its_checkpoint(tmp_path, dtype, atol):
    folder = shutil.copytree(STORED / "command", tmp_path / "command")
    out = folder / f"{dtype}.safetensors"
    options = runs.command_options(folder, out, dtype)
    assert "epoch 1/" not in run(sys.executable, "-m", "tenfuse", *options, "--resume")
    assert_close(load_file(out), load_file(folder / f"{dtype}.expected.safetensors"), atol)
