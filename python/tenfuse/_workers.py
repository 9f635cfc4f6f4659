"""Gives a worker process random numbers of its own."""

import sys
import zlib

from tenfuse import _core


def seed_a_new_worker() -> None:
    """A worker that imports tenfuse anew would start from the same seed as every other.

    It cannot know its parent's seed, but its name counts the children before it. The library itself
    sees to a child of `fork` that has inherited a generator.
    """
    if multiprocessing := sys.modules.get("multiprocessing"):
        name = multiprocessing.current_process().name
        if name != "MainProcess":
            _core.manual_seed(zlib.crc32(name.encode()))
