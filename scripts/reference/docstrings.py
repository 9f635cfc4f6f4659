"""The Python reference: signatures and docstrings, from the sources and the extension's stub."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

Definition = ast.FunctionDef | ast.ClassDef
# The private modules and aliases through which annotations reach public types.
QUALIFIER = re.compile(r"\b(?:tenfuse\.)?_\w+\.(?=[A-Z])|\b_(?=[A-Z])")


@functools.cache
def module_body(name: str) -> list[ast.stmt]:
    path = Path(str(sys.modules[name].__file__))
    if path.suffix != ".py":
        path = path.with_name(path.name.partition(".")[0] + ".pyi")
    return ast.parse(path.read_text()).body


def signature(node: Definition, name: str) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        text = f"class {name}({bases})" if bases else f"class {name}"
    elif any(ast.unparse(each) == "property" for each in node.decorator_list):
        text = f"{name}: {ast.unparse(node.returns) if node.returns else 'Any'}"
    else:
        arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args))
        result = ast.unparse(node.returns) if node.returns else "None"
        text = f"{name}({arguments})" + ("" if result == "None" else f" -> {result}")
    return QUALIFIER.sub("", text)


def members(node: ast.ClassDef) -> Iterator[str]:
    for each in node.body:
        if isinstance(each, ast.AnnAssign) and not ast.unparse(each.target).startswith("_"):
            yield f"- `{QUALIFIER.sub('', ast.unparse(each))}`"
        if not isinstance(each, ast.FunctionDef):
            continue
        is_setter = any(ast.unparse(one).endswith(".setter") for one in each.decorator_list)
        if each.name in ("__init__", "__new__") or not (each.name.startswith("_") or is_setter):
            name = node.name if each.name.startswith("_") else each.name
            summary = " ".join((ast.get_docstring(each) or "").split())
            yield f"- `{signature(each, name)}` {summary}".rstrip()


def entry(name: str, value: object) -> str:
    nodes = [
        node
        for node in module_body(value.__module__)
        if isinstance(node, Definition) and node.name == getattr(value, "__name__", name)
    ]
    # An alias or a function that another has made has no definition of its own.
    signatures = "\n".join(signature(node, name) for node in nodes) or name
    docstrings = dict.fromkeys(map(ast.get_docstring, nodes)) or [inspect.getdoc(value)]
    lists = ("\n".join(members(node)) for node in nodes if isinstance(node, ast.ClassDef))
    parts = [f"### {name}", f"```python\n{signatures}\n```", *docstrings, *lists]
    return "\n\n".join(filter(None, parts))


def section(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield inspect.getdoc(module) or ""
    names = sorted(getattr(module, "__all__", vars(module)), key=lambda name: (name.lower(), name))
    values = {name: getattr(module, name) for name in names if not name.startswith("_")}
    constants = [
        name
        for name, value in values.items()
        if isinstance(value, str | int | float | tuple | None)
    ]
    if constants:
        yield "Constants: " + ", ".join(f"`{name}`" for name in constants) + "."
    for name, value in values.items():
        if callable(value) and getattr(value, "__module__", "").startswith("tenfuse"):
            yield entry(name, value)


def page() -> str:
    package = importlib.import_module("tenfuse")
    found = pkgutil.walk_packages(package.__path__, "tenfuse.")
    names = ["tenfuse", *sorted(each.name for each in found if "._" not in each.name)]
    links = ", ".join(f"[{name}](#{name.replace('.', '')})" for name in names)
    parts = ["# Python reference", "Made from the docstrings by `make docs`.", links]
    parts += (part for name in names for part in section(importlib.import_module(name)))
    return "\n\n".join(filter(None, parts)) + "\n"
