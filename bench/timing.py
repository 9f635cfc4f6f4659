"""Times the contenders of a case: warmed up, and in alternating turns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tenfuse as tn
import tenfuse.torch
from cases import Case, Contender, Settings, Table

Call = Callable[[], Any]
Turn = Callable[[], float]

# The idle workers of OpenMP and OpenBLAS spin for a while, and would slow the next library down.
PAUSE_SECONDS = {"torch": 0.03, "numpy": 0.12, "tenfuse": 0.003}
TURN_SECONDS = 0.03
GRAPH_SECONDS = 0.002
MOST_INPUT_SETS = 16


def bound(contender: Contender, inputs: Sequence[torch.Tensor], device: str, graphs: bool) -> Call:
    """The contender's function on these inputs, as arrays of its own library."""
    function = contender.function
    arrays: Sequence[Any] = inputs
    if contender.library == "numpy":
        arrays = [x.detach().numpy() for x in inputs]
    elif contender.library == "tenfuse":
        if graphs:
            return lambda: tenfuse.torch.run(function, *inputs)
        arrays = [tn.from_dlpack(x.detach(), device=device) for x in inputs]
    return lambda: function(*arrays)


def uses_graphs(table: Table, settings: Settings) -> bool:
    return table.in_graphs and settings.device.startswith("cuda")


def _clock_turn(call: Call, wait: Call, pause: float, least_calls: int) -> Turn:
    """Times by the host's clock."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    estimate = seconds(least_calls)
    calls = max(least_calls, math.ceil(TURN_SECONDS / estimate))

    def turn() -> float:
        if estimate < TURN_SECONDS:
            seconds(1)  # Wakes the threads, and refills the caches.
        result = seconds(calls)
        time.sleep(pause)
        return result

    time.sleep(pause)
    return turn


def _graph_turn(calls: Sequence[Call]) -> Turn:
    """Times by events around replays of a graph that goes through every set of inputs."""
    repeats = math.ceil(8 / len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # `torch.cuda.graph` would also collect garbage and empty the cache, which takes far longer.
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in list(calls) * repeats:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds(replays: int) -> float:
        graph.replay()  # Keeps the device busy while the host queues the rest.
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / replays

    replays = math.ceil(GRAPH_SECONDS / seconds(1))
    return lambda: seconds(replays) / (repeats * len(calls))


def _input_sets(case: Case, inputs: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """Enough sets that the L2 cache has lost one by the time that it comes round again."""
    cache = torch.cuda.get_device_properties(inputs[0].device).L2_cache_size
    count = min(math.ceil(2 * cache / sum(x.nbytes for x in inputs)) + 1, MOST_INPUT_SETS)
    return [inputs, *(case.make_inputs() for _ in range(count - 1))]


def _waiter(contender: Contender, settings: Settings) -> Call:
    if contender.library == "tenfuse":
        return lambda: tn.synchronize(settings.device)
    return torch.cuda.synchronize if settings.on_gpu else lambda: None


def measure(
    table: Table, case: Case, inputs: Sequence[torch.Tensor], settings: Settings, rounds: int
) -> dict[str, list[float]]:
    """Each turn's seconds per call, by contender."""
    graphs = uses_graphs(table, settings)
    sets = _input_sets(case, inputs) if graphs else [inputs]
    turns: dict[str, Turn] = {}
    for contender in (case.ours, *case.others):
        calls = [bound(contender, each, settings.device, graphs) for each in sets]
        if graphs:
            turns[contender.name] = _graph_turn(calls)
        else:
            pause = 0 if settings.on_gpu else PAUSE_SECONDS[contender.library]
            wait = _waiter(contender, settings)
            turns[contender.name] = _clock_turn(calls[0], wait, pause, table.calls_per_turn)
    times: dict[str, list[float]] = {name: [] for name in turns}
    for index in range(rounds):
        # A turn heats the chip for the next one, so the order changes.
        for name in list(turns)[:: -1 if index % 2 else 1]:
            times[name].append(turns[name]())
    return times
