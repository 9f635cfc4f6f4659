"""Draws the JSON of `compare.py`: a panel per table, with a bar per contender and case.

python bench/chart.py results.json chart.png [TITLE_WORDS...]
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "#d9480f"
OTHERS = ("#364fc7", "#868e96", "#74c0fc", "#ced4da", "#2b8a3e")


def _draw_table(axes: Axes, table: dict[str, Any]) -> None:
    rows = table["rows"]
    names = list(dict.fromkeys(name for row in rows for name in row["seconds"]))
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        present = [(index, row) for index, row in enumerate(rows) if name in row["seconds"]]
        bars = axes.bar(
            [index + (place + 0.5) * width - 0.4 for index, _ in present],
            [row["ratios"].get(name, 1) for _, row in present],
            width,
            label=name,
            color=OTHERS[(place - 1) % len(OTHERS)] if place else OURS,
        )
        if place:
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2, rotation=90 * (len(names) > 3))
    axes.margins(y=0.15)
    axes.axhline(1, color=OURS, linewidth=0.7, zorder=0)
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows], fontsize=8)
    axes.set_ylabel("time over tenfuse's")
    axes.set_title(table["title"], loc="left", fontsize=10)
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> None:
    tables = [table for table in results["tables"] if table["rows"]]
    figure = Figure(figsize=(12, 0.4 + 2.7 * len(tables)), layout="constrained")
    figure.suptitle(f"{results['machine']['hardware']}: shorter is faster", fontsize=11)
    for place, table in enumerate(tables):
        _draw_table(figure.add_subplot(len(tables), 1, place + 1), table)
    figure.savefig(path, dpi=100)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    source, target, *words = sys.argv[1:]
    results = json.loads(Path(source).read_text())
    if words:
        results["tables"] = [t for t in results["tables"] if any(w in t["title"] for w in words)]
    draw(results, Path(target))


if __name__ == "__main__":
    main()
