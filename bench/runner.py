"""Runs tables: compiles their kernels, checks each result against its peers', then times it."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import tenfuse as tn
import timing
from cases import Case, Contender, Settings, Table

# The largest |ours - peer's| / |peer's|, in the Euclidean norm. Eager PyTorch rounds to half
# precision after every op, and TF32 keeps 10 bits.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
TF32_TOLERANCE = 2e-3
FLOAT8_TOLERANCE = 5e-2
BEST_PEER = "best peer"


@dataclass(frozen=True)
class Row:
    """A case's measurements. `seconds` has each contender's median, ours first."""

    label: str
    seconds: dict[str, float]
    spread: float
    """The largest mean distance of a contender's turns from its median, as a share of that."""
    peers: list[str]
    flops: float
    bytes: float
    notes: dict[str, Any]

    def ratios(self) -> dict[str, float]:
        """Each other time over ours: above 1, tenfuse is faster."""
        (_, ours), *others = self.seconds.items()
        ratios = {name: seconds / ours for name, seconds in others}
        if self.peers:
            ratios[BEST_PEER] = min(ratios[name] for name in self.peers)
        return ratios


class WrongResult(Exception):
    """tenfuse and a peer disagree."""


def _as_torch(result: Any) -> list[torch.Tensor]:
    results = result if isinstance(result, tuple | list) else [result]
    on_host = [
        x.to("cpu") if isinstance(x, tn.Tensor) and x.device.type != "cuda" else x for x in results
    ]
    return [x.detach() if torch.is_tensor(x) else from_dlpack(x) for x in on_host]


def _tolerance(result: torch.Tensor) -> float:
    if result.dtype == torch.float32 and tn.get_allow_tf32():
        return TF32_TOLERANCE
    return TOLERANCES.get(result.dtype, FLOAT8_TOLERANCE) if result.is_floating_point() else 0


def _distance(actual: torch.Tensor, reference: torch.Tensor) -> float:
    wide = torch.float64 if reference.dtype == torch.float64 else torch.float32
    difference = actual.to(reference.device, wide) - reference.to(wide)
    return float(difference.norm() / reference.to(wide).norm())


def _check(
    case: Case, inputs: Sequence[torch.Tensor], settings: Settings, graphs: bool
) -> dict[str, str]:
    """Gives notes of the errors, if it took the precise result to settle a difference."""

    def results(contender: Contender) -> list[torch.Tensor]:
        return _as_torch(timing.bound(contender, inputs, settings.device, graphs)())

    found, notes = results(case.ours), {}
    truths: list[torch.Tensor] = []
    of_others = [(other, results(other)) for other in case.others]
    peers = {other.name: expected for other, expected in of_others if other.is_peer}
    for name, expected in peers.items():
        for index, (actual, reference) in enumerate(zip(found, expected, strict=True)):
            error = _distance(actual, reference)
            if error <= _tolerance(reference):
                continue
            message = f"{case.label}: differs from {name} by {error:.2e}"
            if case.precise is None:
                raise WrongResult(message)
            truths = truths or _as_torch(case.precise(*inputs))
            precise = truths[index]
            ours = _distance(actual, precise)
            theirs = max(_distance(each[index], precise) for each in peers.values())
            if not ours <= theirs:
                raise WrongResult(f"{message}, and is further than any peer from the truth")
            notes = {"our error": f"{ours:.1%}", "peers', at most": f"{theirs:.1%}"}
    return notes


def compile_kernels(tables: Sequence[Table], settings: Settings) -> None:
    """Calls every case once, many at a time: a GPU's kernels compile on first use."""

    def call(table: Table, case: Case) -> None:
        inputs = case.make_inputs()
        for contender in (case.ours, *case.others):
            if contender is case.ours or contender.library == "tenfuse":
                graphs = timing.uses_graphs(table, settings)
                # Else every backward pass would queue for autograd's one thread per device.
                with torch.autograd.set_multithreading_enabled(False):
                    timing.bound(contender, inputs, settings.device, graphs)()
        tn.synchronize(settings.device)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(call, table, case) for table in tables for case in table.cases]
    for job in jobs:
        job.result()


def rows(table: Table, settings: Settings, rounds: int) -> Iterator[Row | WrongResult]:
    """A row per case. A wrong result is not timed."""
    for case in table.cases:
        torch.manual_seed(0)
        inputs = case.make_inputs()
        try:
            errors = _check(case, inputs, settings, timing.uses_graphs(table, settings))
        except WrongResult as error:
            yield error
            continue
        turns = timing.measure(table, case, inputs, settings, rounds)
        seconds = {name: statistics.median(times) for name, times in turns.items()}
        spread = max(
            statistics.fmean(abs(time / seconds[name] - 1) for time in times)
            for name, times in turns.items()
        )
        peers = [other.name for other in case.others if other.is_peer]
        notes = (case.notes() if case.notes else {}) | errors
        yield Row(case.label, seconds, spread, peers, case.flops, case.bytes, notes)
        if settings.on_gpu:
            torch.cuda.empty_cache()
