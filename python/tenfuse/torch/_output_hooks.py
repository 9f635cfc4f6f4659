"""The hooks with which `transformers` collects hidden states and attention weights.

It leaves them on a model for good. They do nothing in a call that does not ask for their outputs.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_MODULE = "transformers.utils.output_capturing"
_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def has_output_hooks(module: nn.Module) -> bool:
    return any(_key_of(hook) is not None for hook in module._forward_hooks.values())


def _key_of(hook: Any) -> str | None:
    """The name of the outputs that it collects, if it is one of those hooks."""
    code = getattr(hook, "__code__", None)
    if code is None or (hook.__module__, code.co_name) != (_MODULE, "output_capturing_hook"):
        return None
    if "key" not in code.co_freevars or not hasattr(sys.modules[_MODULE], "_active_collector"):
        return None
    return str(hook.__closure__[code.co_freevars.index("key")].cell_contents)


@contextmanager
def without_idle_hooks(block: nn.Module) -> Iterator[None]:
    """Hides them from Dynamo for one call. Another thread's call, which may need them, waits."""
    active = {None, *(sys.modules[_MODULE]._active_collector.get() or ())}
    with _locks.setdefault(block, threading.RLock()):
        idle = {
            module: hooks
            for module in block.modules()
            if (hooks := module._forward_hooks)
            and module is not block
            and active.isdisjoint(map(_key_of, hooks.values()))
        }
        for module in idle:
            module._forward_hooks = OrderedDict()
        try:
            yield
        finally:
            for module, hooks in idle.items():
                module._forward_hooks = hooks
