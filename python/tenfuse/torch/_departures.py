"""Finds the Python whose meaning Dynamo changes without a guard or a graph break.

A caller of `torch.compile` has agreed to that; a caller of `fuse_modules` has not.
"""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import os
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType

from torch._guards import TracingContext

# Their authors keep them true to themselves under Dynamo.
_ADAPTED = ("torch", "transformers", "kernels", "peft", "einops", "tenfuse")
_QUESTIONS = {"is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling"}
# The last is how Python 3.10 begins a `try`.
_HANDLERS = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH", "SETUP_FINALLY"}
_BARE_HANDLER = "PUSH_EXC_INFO", "POP_TOP"
_CACHE = type(functools.cache(len))


def departure() -> str | None:
    """How the graph that Dynamo has just traced may differ from its code, if it may."""
    codes = [code for code in TracingContext.get_traced_code() or () if not _is_adapted(code)]
    for code in codes:
        # A library asks in order to offer the compiler an equivalent.
        if not _is_installed(code) and _QUESTIONS.intersection((*code.co_names, *code.co_freevars)):
            return f"{code.co_name} asks whether it is being compiled"
        if _catches(code):
            return f"{code.co_name} catches exceptions, which a graph cannot"
    if (name := _cached_among(codes)) is not None:
        return f"{name} caches its result, which a graph would compute anew"
    return None


def _is_adapted(code: CodeType) -> bool:
    path = code.co_filename
    packages = [getattr(sys.modules.get(name), "__file__", None) for name in _ADAPTED]
    if any(file and path.startswith(os.path.dirname(file) + os.sep) for file in packages):
        return True
    is_standard = path.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen "))
    return is_standard and not _is_installed(code)


def _is_installed(code: CodeType) -> bool:
    return f"-packages{os.sep}" in code.co_filename


def _catches(code: CodeType) -> bool:
    ops = [instruction.opname for instruction in dis.get_instructions(code)]
    return (
        "suppress" in code.co_names
        or not _HANDLERS.isdisjoint(ops)
        or _BARE_HANDLER in itertools.pairwise(ops)
    )


def _cached_among(codes: Sequence[CodeType]) -> str | None:
    """Dynamo steps past an `lru_cache`, and keeps no record of it."""
    if not codes:
        return None
    for each in gc.get_objects():
        function = getattr(each, "__wrapped__", None) if type(each) is _CACHE else None
        if isinstance(function, FunctionType) and function.__code__ in codes:
            return function.__name__
    return None
