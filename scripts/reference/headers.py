"""The C++ reference: each public header, less its bodies, its private parts and `detail`.

It relies on clang-format's layout, in which a body's brace follows a space and an initialiser's
does not.
"""

import re
from collections.abc import Iterator
from pathlib import Path

TOKEN = re.compile(r"""//.*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|[\s\S]""")
SCOPE = re.compile(r"^\s*(template <.*> )?(namespace|class|struct|enum)\b", re.MULTILINE)
NOISE = re.compile(r"^ *(#.*|// (clang-format|NOLINT).*)\n| *// NOLINT.*", re.MULTILINE)
DETAIL = re.compile(
    r"^namespace detail \{\n([^\n]*\n\}|.*?^\}  // namespace detail)\n", re.M | re.S
)
PRIVATE = re.compile(r"\n*^( *) private:\n.*?^(?=\1\};|\1 p\w+:)", re.MULTILINE | re.DOTALL)


def skip_block(tokens: Iterator[str]) -> None:
    depth = 1
    while depth:
        depth += {"{": 1, "}": -1}.get(next(tokens), 0)


def without_bodies(source: str) -> str:
    done, statement, code, depth = "", "", "", 0
    tokens = (found[0] for found in TOKEN.finditer(source))
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        opens = token == "{" and depth == 0 and re.search(r"[^=]\s$", code) is not None
        if opens and not SCOPE.search(code) and ")" in code and "concept " not in code:
            skip_block(tokens)
            statement = re.sub(r"\)\s+: .*", ")", statement, flags=re.DOTALL).rstrip()
            token = ";"
        statement += token
        code += token if len(token) == 1 else ""
        if opens or (token == ";" and depth == 0):
            done, statement, code = done + statement, "", ""
    return done + statement


def without_export_marks(source: str) -> str:
    """Arguments that were aligned under the first one move left with it."""
    mark = "TENFUSE_API "
    exported = re.compile(rf"^{mark}.*?;$", re.MULTILINE | re.DOTALL)
    source = exported.sub(lambda found: found[0].replace("\n" + " " * len(mark), "\n"), source)
    return source.replace(mark, "")


def section(header: Path, name: str) -> str:
    source = without_export_marks(NOISE.sub("", header.read_text())).lstrip()
    lines = source.splitlines()
    summary = ""
    while lines and re.match(r"//( |$)", lines[0]):
        summary += lines.pop(0)[3:] + "\n"
    source = "\n".join(lines) + "\n"
    source = without_bodies(PRIVATE.sub("\n", DETAIL.sub("", source)))
    source = re.sub(r"^(namespace tenfuse \{|\}  // namespace tenfuse)$", "", source, flags=re.M)
    source = re.sub(r"\n{3,}", "\n\n", source).strip()
    parts = [f"## {name}", summary.strip(), source and f"```cpp\n{source}\n```"]
    return "\n\n".join(filter(None, parts)) if source else ""


def page(include: Path) -> str:
    names = sorted(
        (str(header.relative_to(include)) for header in include.rglob("*.hpp")),
        key=lambda name: (name.count("/"), name),
    )
    sections = {name: text for name in names if (text := section(include / name, name))}
    links = ", ".join(f"[{name}](#{re.sub(r'[/.]', '', name)})" for name in sections)
    introduction = (
        "Made from the headers by `make docs`. Everything is in `namespace tenfuse`, and "
        "`<tenfuse/tenfuse.hpp>` includes it all."
    )
    return "\n\n".join(["# C++ reference", introduction, links, *sections.values()]) + "\n"
