"""Writes the results of `compare.py` into docs/performance.md.

A table there that follows a line `<!-- MACHINE: TITLE -->` is replaced by the measured table of
that title. Measured tables for which the page has no such line are named, and left out.
"""

import argparse
import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def replace_table(page: str, marker: str, table: str) -> str | None:
    """None if the page lacks the marker."""
    found = re.search(rf"^{re.escape(marker)}\n((?:\|.*\n)*)", page, re.MULTILINE)
    return found and page[: found.start(1)] + table + page[found.end(1) :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", help="its name in the page's markers, such as zen4 or h100")
    parser.add_argument("results", type=Path, nargs="+", help="JSON files of compare.py")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()

    page, written = options.page.read_text(encoding="utf-8"), 0
    for path in options.results:
        results = json.loads(path.read_text())
        if results["wrong"]:
            sys.exit(f"page.py: {path} has wrong results, so some rows are missing")
        for table in results["tables"]:
            marker = f"<!-- {options.machine}: {table['title']} -->"
            if replaced := replace_table(page, marker, table["markdown"]):
                page, written = replaced, written + 1
            print("wrote" if replaced else "the page has no", marker)
    options.page.write_text(page, encoding="utf-8")
    return 0 if written else 1


if __name__ == "__main__":
    sys.exit(main())
