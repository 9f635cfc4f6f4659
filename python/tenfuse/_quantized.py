"""Frozen weights in blocks of 4 to 8 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._device import Device

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, TensorLike

__all__ = ["QuantizedTensor", "quantize"]

# The ops that are given a QuantizedTensor. They refuse one that stands for anything but a weight.
_OPS = frozenset(
    {"linear", "mlp", "gated_mlp", "embedding", "grouped_linear", "moe", "linear_cross_entropy"}
    | {"matmul", "matmul_bt", "gemm", "fused_matmul", "save"}
    | {"matmul_bias", "matmul_bias_activation", "matmul_bias_residual"}
)


class QuantizedTensor:
    """Frozen weights in blocks along their last axis, from `quantize` or from a GGUF file.

    It stands for the weight of `linear`, `mlp`, `gated_mlp`, `embedding`, `grouped_linear`, `moe`,
    `linear_cross_entropy` and their modules, and for the right operand of a matmul. It never
    changes. This makes one from a copy of uint8 `blocks`, [..., bytes of a row].
    """

    __slots__ = ("__weakref__", "_weights")
    _weights: Tensor
    # With this, `array @ quantized` comes here.
    __array_ufunc__ = None

    def __init__(self, blocks: TensorLike, format: str) -> None:
        self._weights = _core._from_blocks(_core.clone(blocks), format)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis, in weights."""
        return self._weights.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._weights.ndim

    @property
    def device(self) -> Device:
        """Where the blocks are."""
        return self._weights.device

    @property
    def format(self) -> str:
        """One of q4_0, q5_0, q8_0, q4_k, q6_k and mxfp4."""
        return _core._quantized_parts(self._weights)[1]

    @property
    def blocks(self) -> Tensor:
        """Its memory, as read-only uint8 [..., bytes of a row], whether or not it is transposed."""
        return _core._read_only(_core._quantized_parts(self._weights)[0])

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.blocks.size

    @property
    def T(self) -> QuantizedTensor:
        """The same blocks, with the last two axes swapped."""
        return wrapped(self._weights.mT)

    mT = T

    def to(self, device: str) -> QuantizedTensor:
        """This tensor if it is on `device` already, else a copy there."""
        place = _core._device_name(device)
        return self if place == self.device else wrapped(self._weights.to(place))

    def dequantize(self, dtype: DTypeLike = "float32") -> Tensor:
        """The values, which are exact in float32."""
        return _core._dequantize(self._weights, dtype)

    def _standing_for(self, dtype: DTypeLike) -> QuantizedTensor:
        """The same blocks, from which `embedding` gives that dtype."""
        return wrapped(self._weights.astype(dtype))

    def __rmatmul__(self, x: TensorLike) -> Tensor:
        return _core.matmul(x, self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a QuantizedTensor is no array; call its dequantize")

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedTensor:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return on_blocks, (*_core._quantized_parts(self._weights), str(self._weights.dtype))

    def __repr__(self) -> str:
        return f"QuantizedTensor({list(self.shape)}, format={self.format}, device={self.device})"


def quantize(weight: TensorLike, format: str) -> QuantizedTensor:
    """The nearest weights that `format` can hold, on the device of `weight`.

    The last axis must be a multiple of 32 for "q4_0", "q5_0", "q8_0" and "mxfp4", and of 256 for
    "q4_k" and "q6_k". The blocks are found on the CPU, and are the same on every machine.
    """
    return wrapped(_core._quantize(weight, format))


def wrapped(weights: Tensor) -> QuantizedTensor:
    """For the library's own form of one, which is a Tensor that no user may see."""
    result = QuantizedTensor.__new__(QuantizedTensor)
    result._weights = weights
    return result


def on_blocks(
    blocks: Tensor, format: str, is_transposed: bool = False, dtype: str = "float32"
) -> QuantizedTensor:
    """On the memory of `blocks`. Pickles refer to this by name."""
    result = wrapped(_core._from_blocks(blocks, format).astype(dtype))
    return result.T if is_transposed else result


def argument_of(op: str, x: QuantizedTensor) -> Tensor:
    if op not in _OPS:
        raise TypeError(f"{op}: expected a tensor, got a QuantizedTensor; call its dequantize")
    return x._weights
