"""The package as a whole: its names, its documentation, its examples and its benchmark."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tenfuse as tn
import tenfuse.torch as tt

ROOT = Path(__file__).parents[2]
PACKAGE = Path(tn._core.__file__).parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]

SEAM = {"backend.hpp", "descriptors.hpp", "program.hpp", "storage.hpp", "layer_steps.hpp"}
# What Python has under another name, or as an operator.
RESPELLED = {"name", "to_string", "parse_dtype", "parse_activation", "binary_in_place", "all"}
RESPELLED |= {"from_host", "from_memory", "only_result", "Scalar", "Shape"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if snippets(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def build_folder():
    folder = Path(os.environ.get("TENFUSE_BUILD_DIR", PACKAGE.parents[1]))
    if not (folder / "CMakeCache.txt").exists():
        pytest.skip("needs the C++ build: set TENFUSE_BUILD_DIR")
    return folder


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
    present = {name for module in (tn, tn.nn, tn.optim, tn.scalar_op) for name in vars(module)}
    assert len(declared) > 100 and declared - present - RESPELLED == set()


def test_public_functions_and_classes_have_docstrings():
    for module in (tn, tn.nn, tn.optim, tt, tn.Tensor):
        for name in getattr(module, "__all__", vars(module)):
            value = getattr(module, name)
            if name[0] != "_" and callable(value):
                lines = (value.__doc__ or "").strip().splitlines()
                assert [line for line in lines if line and not line.startswith(f"{name}(")], name


def test_the_package_is_typed(build_folder):
    assert (PACKAGE / "py.typed").exists()
    assert "def matmul_bias_activation(" in (PACKAGE / "_core.pyi").read_text()


def test_importing_it_imports_neither_numpy_nor_pytorch():
    code = "import sys, tenfuse; print({'numpy', 'torch'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).strip() == "set()"


def test_the_command_runs():
    assert tn.__version__ in run(sys.executable, "-m", "tenfuse", "doctor", "--json")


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


@pages_with("python")
def test_the_python_snippets_run(page, tmp_path, monkeypatch):
    """A page's snippets run in order, and share their names."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for snippet in snippets(page, "python"):
        exec(compile(snippet, page.name, "exec"), names)


@pages_with("cpp")
def test_the_cpp_snippets_run(page, tmp_path, build_folder):
    """A snippet with a `main` is a program. The others of a page together are the body of one."""
    programs = [text for text in snippets(page, "cpp") if "int main(" in text]
    if body := "".join(text for text in snippets(page, "cpp") if text not in programs):
        body = re.sub(r"^#include .*", "", body, flags=re.MULTILINE)
        head = "#include <iostream>\n#include <tenfuse/tenfuse.hpp>\nusing namespace tenfuse;\n"
        programs.append(f"{head}int main() {{\n{body}}}\n")
    library = build_folder / "lib"
    flags = [
        "-std=c++20",
        f"-I{ROOT}/include",
        f"-L{library}",
        f"-Wl,-rpath,{library}",
        "-ltenfuse",
    ]
    for program in programs:
        (tmp_path / "snippet.cpp").write_text(program)
        run(os.environ.get("CXX", "c++"), "snippet.cpp", *flags, "-o", "snippet", cwd=tmp_path)
        run(tmp_path / "snippet", cwd=tmp_path)


def accuracy_in(output):
    return float(re.search(r"accuracy ([0-9.]+)%", output)[1])


def test_the_cpp_example_learns(build_folder):
    assert accuracy_in(run(build_folder / "bin" / "example_train")) > 95


def test_the_python_example_learns():
    assert accuracy_in(run(sys.executable, ROOT / "examples" / "train.py")) > 95


def test_the_pytorch_example_fuses(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fuse_modules.py", "--rows", "8", "--steps", "1"])
    runpy.run_path(str(ROOT / "examples" / "fuse_modules.py"), run_name="__main__")
    assert "fused 2 pairs" in capsys.readouterr().out


def test_the_benchmark_checks_and_reports_every_suite(tmp_path):
    pytest.importorskip("matplotlib")
    suites = "forward backward softmax epilogues matmul layouts int8 recipes mlp step host"
    options = ["--suites", *suites.split(), "--shapes", "24x32x16", "5x7", "--rounds", "1"]
    table = run(
        sys.executable, ROOT / "bench" / "compare.py", *options, "--json", tmp_path / "a.json"
    )
    tables = json.loads((tmp_path / "a.json").read_text())["tables"]
    assert all(each["rows"] and each["title"] in table for each in tables)
    row = tables[0]["rows"][0]
    assert row["ratios"]["eager"] == row["seconds"]["eager"] / row["seconds"]["tenfuse"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
