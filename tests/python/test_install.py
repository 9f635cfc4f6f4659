"""The library as another project gets it: installed, or as a subdirectory."""

import json
import os
import re
import shlex
import sys

import pytest

import tenfuse as tn
from conftest import FULL, SEED
from processes import COMPILER, ROOT, compile_program, run

pytestmark = pytest.mark.unsanitized("an ordinary program cannot link with that library")

HEADERS = sorted((ROOT / "include").rglob("*.hpp"))
MINOR_VERSION = tn.__version__.rpartition(".")[0]


def cached(build_folder, variable):
    return re.search(rf"^{variable}:\w+=(.*)", (build_folder / "CMakeCache.txt").read_text(), re.M)[
        1
    ]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, build_folder):
    """An install that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_folder, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libtenfuse.so"))


@pytest.fixture
def source(tmp_path):
    """The README's program."""
    path = tmp_path / "program.cpp"
    path.write_text(re.search(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    return path


def build_with_cmake(source, import_line, *options):
    (source.parent / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.24)
project(user CXX)
{import_line}
add_executable(program program.cpp)
target_link_libraries(program PRIVATE tenfuse::tenfuse)
""")
    build = source.parent / "build"
    run("cmake", "-S", source.parent, "-B", build, "-G", "Ninja", *options)
    run("cmake", "--build", build)
    return build / "program"


def test_a_program_builds_with_find_package(prefix, source):
    line = f"find_package(tenfuse {MINOR_VERSION} REQUIRED)"
    assert "float32" in run(build_with_cmake(source, line, f"-DCMAKE_PREFIX_PATH={prefix}"))


def test_a_program_builds_with_pkg_config(library, source):
    environment = os.environ | {"PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", f"tenfuse = {tn.__version__}", env=environment)
    program = compile_program(source, *shlex.split(flags), f"-Wl,-rpath,{library.parent}")
    assert "float32" in run(program)


@pytest.mark.full
def test_a_program_builds_with_add_subdirectory(source, build_folder):
    dependencies = f"-DTENFUSE_DEPS_PREFIX={cached(build_folder, 'TENFUSE_DEPS_PREFIX')}"
    program = build_with_cmake(source, f'add_subdirectory("{ROOT}" tenfuse)', dependencies)
    assert "float32" in run(program)


def test_the_installed_command_finds_the_same_devices(prefix, build_folder):
    installed, built = (
        json.loads(run(root / "bin" / "tenfuse", "doctor", "--json"))["devices"]
        for root in (prefix, build_folder)
    )
    assert [(each["device"], each["available"]) for each in installed] == [
        (each["device"], each["available"]) for each in built
    ]


@pytest.mark.parametrize(
    ("project", "words"),
    [
        ("libhwy", "Apache"),
        ("nlohmann_json", "Niels Lohmann"),
        ("miniz", "RAD Game Tools"),
        ("cli11", "University of Cincinnati"),
        ("wgpu-native", "gfx-rs"),
        ("webgpu-headers", "BSD 3-Clause"),
    ],
)
def test_the_install_has_the_licence_of_each_dependency(prefix, project, words):
    folder = prefix / "share" / "licenses" / "tenfuse" / project
    assert any(words in path.read_text() for path in folder.iterdir())


def test_the_library_has_a_soname_and_needs_only_miniz_and_the_systems_libraries(library):
    section = run("readelf", "--dynamic", library)
    assert f"soname: [libtenfuse.so.{MINOR_VERSION}]" in section
    needed = set(re.findall(r"Shared library: \[(?:lib|(?=ld))([a-z_+]+)", section))
    assert needed - {"dl", "gcc_s", "ld", "m", "pthread"} == {"c", "miniz", "stdc++", "z"}
    assert f"{library.parent}/tenfuse/libminiz" in run("ldd", library)


def test_only_names_of_the_public_headers_are_exported(library):
    code = re.sub(r"//.*", "", "".join(header.read_text() for header in HEADERS))
    public = set(re.findall(r"\w+", code))
    listing = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library)
    symbols = listing.splitlines()

    def is_public(symbol):
        outline = re.sub(r"<.*?>|\(.*", "", symbol)
        name = re.search(r"(?:^| )(tenfuse::[\w:~]+)", outline)
        return name and set(re.findall(r"\w+", name[1])) <= public

    assert len(symbols) > 200 and [symbol for symbol in symbols if not is_public(symbol)] == []


def test_the_library_is_small(library, tmp_path, build_folder):
    if cached(build_folder, "CMAKE_BUILD_TYPE") != "Release":
        pytest.skip("the limit is for a release build")
    run("strip", library, "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 8_000_000


@pytest.mark.full
def test_a_program_that_includes_every_header_compiles_quickly(build_folder):
    report = run(sys.executable, ROOT / "bench" / "footprint.py", "--build", build_folder)
    assert float(re.search(r"-O2: ([\d.]+) s", report)[1]) < 3


def includes_of(path):
    return re.findall(r'^#\s*include\s*[<"](.*)[>"]', path.read_text(), re.MULTILINE)


def test_public_headers_include_only_each_other_and_the_standard_library():
    for header in HEADERS:
        for name in includes_of(header):
            assert re.fullmatch(r"[a-z_]+", name) or ROOT / "include" / name in HEADERS, header


def test_each_public_header_compiles_alone():
    """The build has shown it already for a header that is the first thing in a source file."""
    first = {name for path in (ROOT / "src").rglob("*.cpp") for name in includes_of(path)[:1]}
    headers = [h for h in HEADERS if FULL or str(h.relative_to(ROOT / "include")) not in first]
    if SEED and not FULL:
        headers = headers[int(SEED) % 4 :: 4]
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"]
    for header in headers:
        run(COMPILER, *flags, "-x", "c++", "-", input=f'#include "{header}"')
