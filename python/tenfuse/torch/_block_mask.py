"""A mask function with its empty and full blocks, for PyTorch's tensors."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tenfuse as tn
from tenfuse import _core
from tenfuse._expr import Expr, index_captured
from tenfuse._score_trace import ScoreTrace, trace_mask_mod, trace_score_mod

# An operator's arguments are tensors and numbers, so it finds a block mask by a key.
_LIVING: weakref.WeakValueDictionary[int, BlockMask] = weakref.WeakValueDictionary()


class _Indexing(torch.overrides.TorchFunctionMode):
    """Dynamo does not look inside a tuple of indices for a value that overrides indexing."""

    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_tuple = function is torch.Tensor.__getitem__ and isinstance(args[1], tuple)
        if is_tuple and any(isinstance(index, Expr) for index in args[1]):
            return index_captured(*args)
        return function(*args, **(kwargs or {}))


def traced(
    function: Callable[..., Any], device: torch.device, score_dtype: torch.dtype | None = None
) -> ScoreTrace:
    """The trace of a score function, or with no `score_dtype` a mask, over PyTorch's tensors."""
    tracer = trace_mask_mod if score_dtype is None else trace_score_mod
    dtypes = ([] if score_dtype is None else [score_dtype]) + [torch.int64] * 4
    if torch.compiler.is_compiling():
        with _Indexing():
            trace = tracer(function, device, dtypes)
    else:
        trace = tracer(function, device, dtypes)
    for x in trace.tensors:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"fused_attention: {trace.name} reads {type(x)}, not a torch.Tensor")
    return trace


class BlockMask:
    """A `mask_mod` whose empty and full blocks have been found, by `create_block_mask`."""

    def __init__(
        self, mask_mod: Callable[..., Any], shape: Sequence[int], device: torch.device
    ) -> None:
        trace = traced(mask_mod, device)
        self.shape = tuple(shape)
        """(batch, heads, queries, keys), with 1 for an axis that broadcasts."""
        self.device = device
        self._text, self._numbers = trace.text, trace.numbers
        self._tensors = [x.detach() for x in trace.tensors]
        # Without a key, each call evaluates the function anew. An inference tensor does not count
        # its changes, so nothing that was found from it can be trusted later.
        self._key: torch.Tensor | None = None
        if torch.compiler.is_compiling() or any(x.is_inference() for x in self._tensors):
            return
        self._versions = [x._version for x in self._tensors]
        self._places = [_place(x.data_ptr(), x.stride()) for x in self._tensors]
        self._native = _core._run_on_torch(self._find, torch.empty(0, device=device), self._tensors)
        key = secrets.randbits(63)
        self._key = torch.tensor(key, device="cpu")
        _LIVING[key] = self

    def _find(self, empty: tn.Tensor, tensors: Sequence[tn.Tensor]) -> _core.BlockMask:
        traced = _core._Traced(self._text, self._numbers, tensors)
        create: Callable[..., _core.BlockMask] = _core._create_block_mask
        return create(traced, *self.shape, empty.device)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_key": None, "_native": None}


def _place(address: int, strides: Sequence[int]) -> tuple[int, ...]:
    return address, *strides


def blocks_for(key: tn.Tensor | None, tensors: Sequence[tn.Tensor]) -> _core.BlockMask | None:
    """What was found for the mask with this key, if it still exists and read these tensors."""
    mask = None if key is None else _LIVING.get(int(key))
    if mask is None or mask._places != [_place(x.data_ptr(), x.strides) for x in tensors]:
        return None
    if mask._versions != [x._version for x in mask._tensors]:
        raise tn.InvalidArgument(
            "fused_attention: a tensor that the block mask reads has been changed in place; call "
            "create_block_mask again, or pass the function itself"
        )
    blocks: _core.BlockMask | None = mask._native
    return blocks


def create_block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    q_length: int,
    kv_length: int,
    device: torch.device | str | None = None,
) -> BlockMask:
    """Finds the empty and the full blocks of `mask_mod` once, for many calls of `fused_attention`.

    None for `batch` or `heads` broadcasts, and for `device` means PyTorch's default. Using the
    result after a tensor that the function captured has changed raises InvalidArgument.
    """
    shape = (1 if batch is None else batch, 1 if heads is None else heads, q_length, kv_length)
    return BlockMask(mask_mod, shape, torch.empty(0, device=device).device)
