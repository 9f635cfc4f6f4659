"""Holds a checkpoint's recomputation to the routes that its forward pass took.

A checkpoint that is not reentrant matches saved tensors by their order. A fused route saves others
than a module's own code, so a change of route would hand backward the wrong ones.
"""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any, TypeVar

import torch

Choice = TypeVar("Choice")

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def has_saving_hooks() -> bool:
    """True in a checkpoint, and in its recomputation."""
    return _top_hooks(True) is not None


def agreed(owner: object, choice: Choice | None) -> Choice | None:
    """The choice of a route, where None is the module's own code.

    In a recomputation it is None if it was so at first. Any other difference raises.
    """
    if (hooks := _top_hooks(True)) is None:
        return choice
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return choice
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" not in cells:
        _choices(cells["frame"].cell_contents, owner).append(choice)
        return choice
    # Each recomputation has a hook of its own.
    counts = vars(pack).setdefault("_tenfuse_counts", Counter())
    earlier = _choices(cells["target_frame_ref"].cell_contents(), owner)[counts[owner] :]
    counts[owner] += 1
    if not earlier:  # Backward has begun before the forward pass ended.
        return choice
    if earlier[0] is not None and earlier[0] != choice:
        raise RuntimeError(
            "fuse_modules: a checkpointed block ran fused, and cannot be recomputed in the same "
            "way: a hook, a mode such as FlopCounterMode, or a setting has changed since. Make the "
            "change before the forward pass, or checkpoint with use_reentrant=True"
        )
    return None if earlier[0] is None else choice


def _choices(frame: Any, owner: object) -> list[Any]:
    found: list[Any] = vars(frame).setdefault("_tenfuse_choices", {}).setdefault(owner, [])
    return found
