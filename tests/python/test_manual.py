"""Runs the snippets of README.md and docs/. docs/building.md has the rules for writing one."""

import re
import shlex
import struct
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from conftest import FULL
from processes import ROOT, compile_program, run
from reference import as_torch

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- full -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)
MAIN = "int main()"


class Snippet(NamedTuple):
    line: int
    text: str
    runs: bool


def snippets(page, language):
    text = page.read_text()
    return [
        Snippet(text.count("\n", 0, found.start(3)) + 1, found[3], FULL or not found[1])
        for found in FENCE.finditer(text)
        if found[2] == language
    ]


def pages_with(language):
    pages = [page for page in PAGES if snippets(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_the_python_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for snippet in snippets(page, "python"):
        code = compile("\n" * (snippet.line - 1) + snippet.text, page, "exec")
        if snippet.runs:
            exec(code, names)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "library"),
    [(torch.float32, 1e-5, tn), (torch.bfloat16, 3e-2, tn), (torch.float32, 1e-5, tt)],
    ids=["float32", "bfloat16", "torch"],
)
def test_the_folded_rms_norm_keeps_its_dtype_and_has_gradients(dtype, tolerance, library, device):
    if library is tt and device != "cpu":
        pytest.skip("PyTorch's front is tried on the CPU")
    recipes = snippets(ROOT / "docs" / "transformers.md", "python")
    (recipe,) = (each.text for each in recipes if each.text.startswith("def add_and_norm"))
    names = {"tn": tn, "tt": tt}
    exec(recipe.replace("tn.fused_", "tt.fused_") if library is tt else recipe, names)

    def unfused(mixed, stream, w_o, gamma, w_gate, w_up, w_down, next_gamma, w_qkv):
        stream = mixed @ w_o.T + stream
        x = F.rms_norm(stream, gamma.shape, gamma, 1e-6)
        stream = (F.silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T + stream
        return stream, F.rms_norm(stream, gamma.shape, next_gamma, 1e-6) @ w_qkv.T

    def results(function, values):
        leaves = [value.detach().requires_grad_() for value in values]
        stream, y = function(*leaves)
        (stream.sum() + (y * y).sum()).backward()
        return [stream.detach(), y.detach(), *(leaf.grad for leaf in leaves)]

    torch.manual_seed(0)
    shapes = [(2, 9, 8), (2, 9, 24), (24, 8), (24,), (16, 24), (16, 24), (24, 16), (24,), (5, 24)]
    values = [(torch.randn(shape) * shape[-1] ** -0.5).to(dtype) for shape in shapes]
    values[3] = values[3].float()
    given = values if library is tt else [tn.from_dlpack(x, device=device) for x in values]
    found = results(names["between_attentions"], given)
    assert found[0].dtype == found[1].dtype == given[0].dtype
    for ours, exact in zip(found, results(unfused, [x.double() for x in values]), strict=True):
        error = (ours if library is tt else as_torch(ours)) - exact
        assert error.abs().max() <= tolerance * exact.abs().max()


def cpp_programs(page):
    """Whether each of the page's programs runs, and its text, which defines `entry`."""
    body, long_body = "", ""
    for snippet in snippets(page, "cpp"):
        text = f'#line {snippet.line} "{page}"\n{INCLUDE.sub("", snippet.text)}'
        if MAIN in text:
            yield snippet.runs, text.replace(MAIN, "auto entry()")
        elif snippet.runs:
            body += text
        else:
            long_body += text
    if body or long_body:
        statements = f"{body}if (false) {{\n{long_body}}}\n"
        yield True, f"using namespace tenfuse;\nvoid entry() {{\n{statements}}}\n"


def compile_snippets(pages, folder, build_folder):
    """One executable for all pages, so that the headers are parsed once. It takes a page's name."""
    headers = (path.relative_to(ROOT / "include") for path in (ROOT / "include").rglob("*.hpp"))
    includes = {f"#include <{header}>" for header in ("iostream", "string_view", *headers)}
    definitions, calls = [], []
    for page in pages:
        includes.update(*(INCLUDE.findall(snippet.text) for snippet in snippets(page, "cpp")))
        for runs, program in cpp_programs(page):
            space = f"snippet_{len(definitions)}"
            definitions.append(f"namespace {space} {{\n{program}}}")
            if runs:
                calls.append(f'if (page == "{page.name}") {space}::entry();')
    main = ["int main(int, char** argv) {", "const std::string_view page = argv[1];", *calls, "}"]
    source = folder / "snippets.cpp"
    source.write_text("\n".join([*sorted(includes), *definitions, *main]))
    library = build_folder / "lib"
    flags = [f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-ltenfuse"]
    return compile_program(source, *flags)


@pytest.fixture(scope="module")
def cpp_snippets(tmp_path_factory, build_folder):
    return compile_snippets(PAGES, tmp_path_factory.mktemp("manual"), build_folder)


@pytest.mark.unsanitized("the compiler would inherit the sanitizer")
@pages_with("cpp")
def test_the_cpp_snippets_run(page, tmp_path, cpp_snippets):
    run(cpp_snippets, page.name, cwd=tmp_path)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A folder like Fashion-MNIST's, with a few random images."""
    folder = tmp_path_factory.mktemp("images")
    random = np.random.default_rng(0)
    for part in ("train", "t10k"):
        for kind, shape in (("images", (16, 28, 28)), ("labels", (16,))):
            header = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)
            values = random.integers(0, 10, shape, np.uint8).tobytes()
            (folder / f"{part}-{kind}-idx{len(shape)}-ubyte").write_bytes(header + values)
    return folder


def run_tenfuse(arguments, images, folder):
    if "--data" in arguments:
        arguments[arguments.index("--data") + 1] = images
    if "--device" in arguments:
        position = arguments.index("--device") + 1
        # A GPU compiles every kernel first, which takes long.
        present = [device.type for device in tn.registered_devices()] if FULL else []
        if arguments[position] not in present:
            arguments[position] = "cpu"
    run(sys.executable, "-m", "tenfuse", *arguments, cwd=folder)


@pages_with("sh")
def test_the_shell_snippets_run_or_name_what_exists(page, tmp_path, images):
    """Commands that build, install or benchmark are too long to run from here."""
    makefile = (ROOT / "Makefile").read_text()
    for snippet in snippets(page, "sh"):
        for line in snippet.text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            for word in words:
                if re.fullmatch(r"(bench|examples|scripts|tests)/[\w./-]+", word):
                    assert (ROOT / word).exists(), line
            if len(words) > 1 and words[0] == "make" and "=" not in words[1]:
                assert f"\n{words[1]}:" in makefile, line
            if snippet.runs and "tenfuse" in words and words[0] in ("tenfuse", "mpirun"):
                run_tenfuse(words[words.index("tenfuse") + 1 :], images, tmp_path)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        prose = FENCE.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, path, anchor)


@pytest.mark.unsanitized("that build makes no stub")
def test_the_reference_has_every_public_name_and_no_private_one(tmp_path):
    run(sys.executable, ROOT / "scripts" / "reference", tmp_path)
    python, cpp = ((tmp_path / name).read_text() for name in ("python.md", "cpp.md"))
    functions = {name for name, value in vars(tn).items() if callable(value) and name[0] != "_"}
    assert functions <= set(re.findall(r"^### (\w+)", python, re.MULTILINE))
    assert "- `astype(dtype" in python

    headers = "".join(path.read_text() for path in (ROOT / "include").rglob("*.hpp"))
    headers = re.sub(r"namespace detail \{.*?\n\}(  //.*?)?\n\n", "", headers, flags=re.DOTALL)
    exported = re.findall(r"^TENFUSE_API [^(]*?(\w+\()", headers, re.MULTILINE)
    assert len(exported) > 100 and [name for name in exported if name not in cpp] == []
    assert (
        "private:" not in cpp
        and "namespace detail" not in cpp
        and "{ return" not in re.sub("//.*", "", cpp)
    )
