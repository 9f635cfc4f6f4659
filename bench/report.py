"""Prints results as Markdown tables, and gathers them for JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from runner import BEST_PEER, Row


def geometric_means(rows: Sequence[Row]) -> dict[str, float]:
    """Per contender, over the rows that it has."""
    ratios = [row.ratios() for row in rows]
    names = dict.fromkeys(name for each in ratios for name in each)
    if all(len(row.peers) < 2 for row in rows):
        names.pop(BEST_PEER, None)
    return {
        name: statistics.geometric_mean(each[name] for each in ratios if name in each)
        for name in names
    }


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _rate(row: Row, seconds: float, peak_flops: float | None) -> str:
    if row.bytes:
        return f"{row.bytes / seconds / 1e9:.1f} GB/s"
    if not row.flops:
        return ""
    rate = row.flops / seconds
    text = f"{rate / 1e12:.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.1f} GFLOP/s"
    return f"{text} ({rate / peak_flops:.0%})" if peak_flops else text


def markdown(rows: Sequence[Row], peak_flops: float | None) -> str:
    """Our time and rate, then each other contender's time over ours."""
    means = geometric_means(rows)
    notes = list(dict.fromkeys(name for row in rows for name in row.notes))
    lines = [["", "tenfuse", "rate (of peak)" if peak_flops else "rate", *means, *notes, "spread"]]
    for row in rows:
        ours, ratios = next(iter(row.seconds.values())), row.ratios()
        cells = [f"{ratios[name]:.3f}" if name in ratios else "" for name in means]
        cells += [str(row.notes.get(name, "")) for name in notes]
        lines.append(
            [row.label, _duration(ours), _rate(row, ours, peak_flops), *cells, f"{row.spread:.0%}"]
        )
    if len(rows) > 1:
        cells = [f"{mean:.3f}" for mean in means.values()] + [""] * (len(notes) + 1)
        lines.append(["geometric mean", "", "", *cells])
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *["-" * (width - 1) + ":" for width in widths[1:]]])
    padded = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in padded)


def as_json(title: str, rows: Sequence[Row], peak_flops: float | None) -> dict[str, Any]:
    return {
        "title": title,
        "peak_flops": peak_flops,
        "markdown": markdown(rows, peak_flops),
        "rows": [{**dataclasses.asdict(row), "ratios": row.ratios()} for row in rows],
        "geometric_means": geometric_means(rows),
    }
