"""The package as a whole: its names, its docstrings, its examples and its benchmark."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tenfuse as tn
import tenfuse.torch as tt
from processes import ROOT, run

PACKAGE = Path(tn._core.__file__).parent

SEAM = {"backend.hpp", "descriptors.hpp", "program.hpp", "storage.hpp", "layer_steps.hpp"}
SEAM |= {"attention_steps.hpp", "binding.hpp", "norm_steps.hpp"}
SEAM |= {"experts_steps.hpp", "grouped_gemm_descriptor.hpp"}
# What Python has under another name, or as an operator.
RESPELLED = {"name", "to_string", "parse_dtype", "parse_activation", "binary_in_place", "all"}
RESPELLED |= {"subscript", "assign_subscript", "at", "fused_attention_with_lse"}
RESPELLED |= {"from_host", "from_memory", "only_result", "Scalar", "Shape"}
RESPELLED |= {"load_contents", "save_in_order", "ActivationFunction"}
RESPELLED |= {"load_gguf", "save_gguf", "load_gguf_metadata", "parse_quant_format"}
# In Python a format is a string, and a QuantizedTensor's `blocks` shows these sizes.
RESPELLED |= {"block_size", "block_bytes"}
# Steps for another tape, which `tenfuse.torch` calls.
RESPELLED |= {"linear_cross_entropy_forward", "linear_cross_entropy_backward", "rotary_backward"}


def test_every_public_name_of_the_headers_is_in_python(build_folder):
    pattern = (
        r"^(?:class TENFUSE_API (\w+)|TENFUSE_API [^(]*?(\w+)\(|template <Elementwise T> T (\w+)\()"
    )
    declared = {
        "".join(groups)
        for header in (ROOT / "include").rglob("*.hpp")
        if header.name not in SEAM
        for groups in re.findall(pattern, header.read_text(), re.MULTILINE)
    }
    modules = (tn, tn.distributed, tn.nn, tn.optim, tn.optim.lr_scheduler, tn.scalar_op)
    present = {name for module in modules for name in vars(module)}
    assert len(declared) > 100 and declared - present - RESPELLED == set()


def test_public_functions_and_classes_have_docstrings():
    for module in (tn, tn.nn, tn.optim, tt, tn.Tensor):
        for name in getattr(module, "__all__", vars(module)):
            value = getattr(module, name)
            if name[0] != "_" and callable(value):
                lines = (value.__doc__ or "").strip().splitlines()
                assert [line for line in lines if line and not line.startswith(f"{name}(")], name


@pytest.mark.unsanitized("that build makes no stub")
def test_the_package_is_typed(build_folder):
    assert (PACKAGE / "py.typed").exists()
    assert "def matmul_bias_activation(" in (PACKAGE / "_core.pyi").read_text()


def test_importing_it_imports_neither_numpy_nor_pytorch():
    code = "import sys, tenfuse; print({'numpy', 'torch'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).strip() == "set()"


def test_the_command_runs():
    assert tn.__version__ in run(sys.executable, "-m", "tenfuse", "doctor", "--json")


def test_a_driver_that_lacks_a_function_is_reported(tmp_path, monkeypatch):
    maps = Path("/proc/self/maps").read_text().split()
    (tmp_path / "libcuda.so.1").symlink_to(next(word for word in maps if "/libm.so" in word))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    code = "import tenfuse; print(tenfuse.device_reports())"
    assert "the NVIDIA driver lacks cu" in run(sys.executable, "-c", code)


def test_the_process_ends_cleanly_with_tensors_still_shared():
    code = """
import threading, numpy as np, tenfuse as tn
x = tn.from_dlpack(np.ones((64, 64), np.float32)); y = (x * 2).numpy(); x.requires_grad = True
graph = tn.capture(lambda: x @ x, "cpu")
def work():
    while True: (tn.from_dlpack(y) @ x).sum().item()
threading.Thread(target=work, daemon=True).start()
print(tn.sum(x @ y).item())
"""
    for _ in range(3):
        assert float(run(sys.executable, "-c", code, timeout=60)) == 2 * 64**3


def test_a_child_of_fork_multiplies_without_its_parents_threads():
    code = """
import os, signal, torch, tenfuse as tn, tenfuse.torch as tt
x = torch.ones(512, 512)
def corners():
    return tt.linear(x, x)[0, 0].item(), (tn.from_dlpack(x) @ tn.from_dlpack(x))[0, 0].item()
corners()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(corners() != (512, 512))
print(os.wait()[1])
"""
    assert run(sys.executable, "-c", code).strip() == "0"


def accuracy_in(output):
    return float(re.search(r"accuracy ([0-9.]+)%", output)[1])


def test_the_cpp_example_learns(build_folder):
    assert accuracy_in(run(build_folder / "bin" / "example_train")) > 95


def test_the_python_example_learns():
    assert accuracy_in(run(sys.executable, ROOT / "examples" / "train.py")) > 95


def test_the_pytorch_example_fuses(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fuse_modules.py", "--rows", "8", "--steps", "1"])
    runpy.run_path(str(ROOT / "examples" / "fuse_modules.py"), run_name="__main__")
    assert "fused 2, 3: linear with gelu" in capsys.readouterr().out


def test_the_benchmark_checks_and_reports_attention(tmp_path):
    options = ["--suites", "attention", "decoding", "--shapes", "1x2x40x8", "--rounds", "1"]
    table = run(sys.executable, ROOT / "bench" / "compare.py", *options, "--json", tmp_path / "a")
    assert table.count("| 1x2x40x8") == 3 and "scratch" in table


def test_the_benchmark_lets_the_precise_result_settle_a_difference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import runner
    from cases import Case, Contender, Settings, Table

    def outcome(ours, peers, precise=lambda x: x):
        sides = Contender("ours", lambda x: x * ours), [Contender("peer", lambda x: x * peers)]
        table = Table("", [Case("", lambda: [torch.ones(4)], *sides, precise=precise)])
        return next(runner.rows(table, Settings("cpu", torch.float32), 1))

    assert outcome(1.03, 0.96).notes == {"our error": "3.0%", "peers', at most": "4.0%"}
    assert isinstance(outcome(1.05, 0.96), runner.WrongResult)
    assert isinstance(outcome(1.03, 0.96, precise=None), runner.WrongResult)


def test_the_benchmark_checks_and_reports_every_suite(tmp_path):
    pytest.importorskip("matplotlib")
    suites = "forward backward softmax epilogues matmul layouts int8 recipes mlp step host scaling"
    options = ["--suites", *suites.split(), "--shapes", "24x32x16", "5x7", "--rounds", "1"]
    table = run(
        sys.executable, ROOT / "bench" / "compare.py", *options, "--json", tmp_path / "a.json"
    )
    tables = json.loads((tmp_path / "a.json").read_text())["tables"]
    assert all(each["rows"] and each["title"] in table for each in tables)
    row = tables[0]["rows"][0]
    assert row["ratios"]["eager"] == row["seconds"]["eager"] / row["seconds"]["tenfuse"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    page = tmp_path / "page.md"
    title, old = tables[0]["title"], "| old |\n| --- |\n"
    kept = f"\nProse.\n<!-- another: {title} -->\n{old}"
    page.write_text(f"<!-- mine: {title} -->\n{old}{kept}")
    run(sys.executable, ROOT / "bench" / "page.py", "mine", tmp_path / "a.json", "--page", page)
    written = page.read_text()
    assert written.endswith(f"|\n{kept}") and written.count(old) == 1
    assert f"{row['ratios']['eager']:.3f}" in written
