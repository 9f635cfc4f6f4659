"""Gives a worker process that starts afresh random numbers of its own.

The library itself sees to a child of `fork`, which inherits a generator.
"""

import hashlib
import multiprocessing
import weakref
from typing import Any

from tenfuse import _core


def seed_workers() -> None:
    """Prepares this process as a parent, and as a worker whose parent has not imported tenfuse."""
    process: Any = multiprocessing.current_process()
    if process.name != "MainProcess":
        # The name counts the children before this one.
        _core.manual_seed(_hashed(process.name))
    # Each new Process copies these settings, and `start` pickles them for the worker.
    process._config["tenfuse"] = _Heritage()


class _Heritage:
    """Pickles as the seed of the next child."""

    def __reduce__(self) -> tuple[Any, ...]:
        seed, counter, children = [*_core.get_rng_state().tolist(), 0][:3]
        state = _core.zeros(3, dtype="int64", device="cpu")
        state[0], state[1], state[2] = seed, counter, children + 1
        _core.set_rng_state(state)
        return _Heritage, (), _Seed(_hashed((seed, counter, children)))

    def __setstate__(self, seed: "_Seed") -> None:
        # Only the unpickler holds `seed`, so this waits until the script and the target's module
        # have been imported, either of which may call `manual_seed` at its top.
        weakref.finalize(seed, _core.manual_seed, seed.value)


class _Seed:
    def __init__(self, value: int) -> None:
        self.value = value


def _hashed(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little") >> 1
