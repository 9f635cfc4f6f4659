"""Quantized weights as a subclass of `torch.Tensor`, so that PyTorch's modules can hold them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tenfuse as tn
from tenfuse import _core
from tenfuse._core import _run_on_torch as run
from tenfuse._quantized import on_blocks
from tenfuse.torch import _functional
from tenfuse.torch._layers import Layer, Values
from tenfuse.torch._quantized_layers import Form, OnBlocks, Rows, shape_of
from tenfuse.torch._tape import StoredWeight, apply

aten = torch.ops.aten


class QuantizedTensor(StoredWeight):
    """A frozen weight on uint8 `blocks`, [..., bytes of a row]; see `tenfuse.QuantizedTensor`.

    It stands for a weight in this package's functions and in PyTorch's `linear`, `embedding` and
    `matmul`. So a module can hold it, as `nn.Parameter(weight, requires_grad=False)`. `dtype` is
    that of the rows that `embedding` gives.
    """

    _cell: list[Tensor]
    """The blocks of this tensor and its views. A write replaces them, so copies share them."""
    format: str
    is_transposed: bool

    def __new__(
        cls,
        blocks: Tensor,
        format: str,
        dtype: torch.dtype = torch.float32,
        is_transposed: bool = False,
    ) -> QuantizedTensor:
        if blocks.dtype != torch.uint8 or blocks.ndim < 1 + is_transposed:
            raise tn.DTypeMismatch("QuantizedTensor: blocks must be uint8 [..., bytes of a row]")
        shape = shape_of(blocks, (format, is_transposed))
        own: QuantizedTensor = Tensor._make_wrapper_subclass(
            cls, shape, [0] * len(shape), dtype=dtype, device=blocks.device
        )
        if type(blocks) is Tensor:
            # `dense.data = own` takes this memory with no call to ask, and would crash with none.
            memory = blocks.new_full((), torch.nan, dtype=dtype).untyped_storage()
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
                own.set_(memory, 0, shape, [0] * len(shape))
        own._cell, own.format, own.is_transposed = [blocks.contiguous()], format, is_transposed
        return own

    @property
    def blocks(self) -> Tensor:
        """Its memory, whether or not it is transposed."""
        return self._cell[0]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes."""
        return self.blocks.nbytes

    @property
    def T(self) -> QuantizedTensor:  # type: ignore[override]
        """The same blocks, with the last two axes swapped."""
        return self._view(not self.is_transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, which are exact in float32."""
        name = str(dtype).removeprefix("torch.")
        values: Tensor = run(lambda own: on_blocks(own, *self._form).dequantize(name), self.blocks)
        return values

    @property
    def _form(self) -> Form:
        return self.format, self.is_transposed

    def _view(self, is_transposed: bool) -> QuantizedTensor:
        view = QuantizedTensor(self.blocks, self.format, self.dtype, is_transposed)
        view._cell = self._cell
        return view

    @staticmethod
    def apply_layer(layer: Layer, inputs: Values) -> Values:
        weights = {i: x for i, x in enumerate(inputs) if isinstance(x, QuantizedTensor)}
        if any(x.requires_grad for x in weights.values()) and torch.is_grad_enabled():
            raise tn.InvalidArgument(
                f"{layer.name}: a QuantizedTensor is frozen; "
                "hold it as nn.Parameter(weight, requires_grad=False)"
            )
        plain = [x.blocks if i in weights else x for i, x in enumerate(inputs)]
        return apply(OnBlocks(layer, {i: x._form for i, x in weights.items()}), plain)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({list(self.shape)}, format={self.format}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Any = QuantizedTensor(self.blocks, self.format, self.dtype, self.is_transposed)
        vars(twin).update(vars(self), _cell=twin._cell)
        return twin  # type: ignore[no-any-return]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.format, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], rest: Any, *sizes: Any) -> Tensor:
        return QuantizedTensor(inner["blocks"], *rest)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        x, options = args[0], dict(kwargs or {})
        if func in (aten.detach.default, aten.alias.default):
            return x._view(x.is_transposed)
        if func in (aten._to_copy.default, aten.clone.default):
            blocks = x.blocks.to(options.get("device"))
            return cls(blocks, x.format, options.get("dtype") or x.dtype, x.is_transposed)
        swaps = func is aten.transpose.int and sum(a % x.ndim for a in args[1:]) == 2 * x.ndim - 3
        if swaps or func is aten.t.default:
            return x.T
        if func is aten.copy_.default:
            return _copy(x, args[1])
        # In inference mode, ops that are made of others come here whole.
        if (result := func.decompose(*args, **options)) is not NotImplemented:
            return result
        raise NotImplementedError(f"{func}: it takes no QuantizedTensor; call its dequantize")


def quantize(weight: Tensor, format: str) -> QuantizedTensor:
    """The nearest weights that `format` can hold; see `tenfuse.quantize`."""
    _functional._check("quantize", (weight,))
    blocks = run(lambda own: _core.clone(tn.quantize(own, format).blocks), weight.detach())
    return QuantizedTensor(blocks, format, weight.dtype)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.dequantize())
    if not isinstance(source, QuantizedTensor) or source._form != target._form:
        raise tn.DTypeMismatch(f"copy_: the target is {target.format}, and the source must be too")
    if source.shape != target.shape:
        raise tn.ShapeMismatch(f"copy_: the source is {source.shape}, the target {target.shape}")
    target._cell[0] = source.blocks.to(target.device)
    return target


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _functional.linear(input, weight, bias)


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    return _functional.linear(input, other.mT)


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **_: Any
) -> Tensor:
    if max_norm is not None:
        raise tn.InvalidArgument("embedding: max_norm would change a QuantizedTensor")
    rows: Tensor = apply(Rows(), (input, weight))[0]
    return rows.to(weight.dtype)


def _share_memory(weight: QuantizedTensor) -> Tensor:
    weight.blocks.share_memory_()
    return weight


def _set_data(weight: Tensor, value: Tensor) -> Tensor:
    raise tn.InvalidArgument(
        "a QuantizedTensor's data cannot be set; give the module a new nn.Parameter"
    )


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    Tensor.share_memory_: _share_memory,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
}

torch.serialization.add_safe_globals([QuantizedTensor])
