"""The programs in the manual of version 0.1.0 still run."""

import subprocess

import pytest

import test_manual as manual
from processes import ROOT, run
from test_manual import images as images

RELEASE = "68af69f"

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode != 0:
        pytest.skip(f"needs a clone whose history has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    for name in run(*git, "ls-tree", "--name-only", RELEASE, "README.md", "docs/").split():
        if name.endswith(".md"):
            (folder / name.removeprefix("docs/")).write_text(run(*git, "show", f"{RELEASE}:{name}"))
    return sorted(folder.iterdir())


@pytest.fixture(autouse=True)
def quick_snippets_only(monkeypatch):
    """The long ones are still compiled."""
    monkeypatch.setattr(manual, "FULL", False)


def each_with(language, pages, tmp_path):
    """Those of `pages` that have such snippets, each with an empty folder."""
    chosen = [page for page in pages if manual.snippets(page, language)]
    assert chosen
    for page in chosen:
        (tmp_path / page.stem).mkdir()
        yield page, tmp_path / page.stem


def test_the_python_snippets_run(pages, tmp_path, monkeypatch):
    for page, folder in each_with("python", pages, tmp_path):
        manual.test_the_python_snippets_run(page, folder, monkeypatch)


@pytest.mark.unsanitized("the compiler would inherit the sanitizer")
def test_the_cpp_snippets_run(pages, tmp_path, build_folder):
    program = manual.compile_snippets(pages, tmp_path, build_folder)
    for page, folder in each_with("cpp", pages, tmp_path):
        run(program, page.name, cwd=folder)


def test_the_shell_snippets_run(pages, tmp_path, images):
    for page, folder in each_with("sh", pages, tmp_path):
        manual.test_the_shell_snippets_run_or_name_what_exists(page, folder, images)
