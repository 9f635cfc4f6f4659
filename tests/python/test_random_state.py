"""Random numbers in worker processes, and in PyTorch's CUDA graphs."""

import json
import sys

import pytest
import torch

import tenfuse as tn
from processes import run


def test_forked_workers_draw_different_numbers_that_follow_from_the_seed():
    code = """
import json, os, tenfuse as tn
def worker():
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, str(tn.rand(()).item()).encode())
        os._exit(0)
    os.wait()
    return float(os.read(reader, 100))
def epochs(seed):
    tn.manual_seed(seed)
    return [worker() for _ in range(4)] + [tn.rand(()).item()]
first, again, other = epochs(1), epochs(1), epochs(2)
state, unbroken = tn.get_rng_state(), worker()
tn.manual_seed(1)
unforked = tn.rand(()).item()
tn.set_rng_state(state)
print(json.dumps([first, again, other, unforked, unbroken, worker()]))
"""
    first, again, other, unforked, unbroken, resumed = json.loads(run(sys.executable, "-c", code))
    assert first == again and len({*first, *other, unbroken}) == 11
    assert first[-1] == unforked and resumed == unbroken


def test_spawned_workers_draw_different_numbers(tmp_path):
    script = tmp_path / "workers.py"
    script.write_text("""
import multiprocessing, tenfuse as tn
def draw():
    print(tn.rand(()).item())
if __name__ == "__main__":
    for _ in range(2):
        worker = multiprocessing.get_context("spawn").Process(target=draw)
        worker.start()
        worker.join()
    draw()
""")
    *workers, parent = map(float, run(sys.executable, script).split())
    assert len({*workers, parent}) == 3
    assert parent == tn.rand((), generator=tn.Generator(0)).item()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_fresh_workers_follow_the_parents_seed_and_not_the_scripts_top(tmp_path, method):
    script = tmp_path / "workers.py"
    script.write_text("""
import multiprocessing, sys, tenfuse as tn
tn.manual_seed(1)
def draw():
    inherited = tn.rand(()).item()
    tn.manual_seed(7)
    print(inherited, tn.rand(()).item())
if __name__ == "__main__":
    for seed in (1, None, 2, 1):
        if seed:
            tn.manual_seed(seed)
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=draw)
        worker.start()
        worker.join()
""")
    numbers = list(map(float, run(sys.executable, script, method).split()))
    first, second, other, again = numbers[::2]
    assert first == again and len({first, second, other}) == 3
    assert set(numbers[1::2]) == {tn.rand((), generator=tn.Generator(7)).item()}


def test_each_replay_of_pytorchs_graph_draws_new_numbers(cuda):
    def draws(seed):
        tn.manual_seed(seed)
        ones, graph = tn.ones(4096, device=cuda), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), tn.stream(torch.cuda.current_stream()):
            normal, kept = tn.randn(4096, device=cuda), tn.dropout(ones, 0.5)
        for _ in range(3):
            graph.replay()
            assert abs(normal.numpy().std() - 1) < 0.1 and abs(kept.numpy().mean() - 1) < 0.1
            yield from (normal.tobytes(), kept.tobytes())

    first = list(draws(1))
    assert first == list(draws(1)) and len({*first, *draws(2)}) == 12
