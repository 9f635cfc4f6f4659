"""The layers that a transformer has beside Linear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._errors import InvalidArgument, ShapeMismatch
from tenfuse._quantized import QuantizedTensor
from tenfuse.nn._initial import skipping
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike

__all__ = ["Dropout", "Embedding", "LayerNorm", "RMSNorm"]


def _sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


class LayerNorm(Module):
    """`layer_norm` over the last axes.

    The weight starts as ones, and the bias as zeros. As in Linear, a narrower `x` makes it compute
    from rounded copies of them.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
    ) -> None:
        self.normalized_shape, self.eps = _sizes(normalized_shape), eps
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if elementwise_affine:
            self.weight = _core.ones(normalized_shape, dtype=dtype, device=device).requires_grad_()
            self.bias = _core.zeros_like(self.weight).requires_grad_() if bias else None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = narrowed(self.weight, x), narrowed(self.bias, x)
        return _core.layer_norm(x, self.normalized_shape, weight, bias, self.eps)

    def __repr__(self) -> str:
        return f"LayerNorm({self.normalized_shape}, eps={self.eps})"


class RMSNorm(Module):
    """`rms_norm` over the last axes; otherwise as LayerNorm."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
    ) -> None:
        self.normalized_shape, self.eps = _sizes(normalized_shape), eps
        self.weight: Tensor | None = None
        if elementwise_affine:
            self.weight = _core.ones(normalized_shape, dtype=dtype, device=device).requires_grad_()

    def forward(self, x: Tensor) -> Tensor:
        return _core.rms_norm(x, self.normalized_shape, narrowed(self.weight, x), self.eps)

    def __repr__(self) -> str:
        return f"RMSNorm({self.normalized_shape}, eps={self.eps})"


class Embedding(Module):
    """A table of vectors, which start standard normal.

    Row `padding_idx` starts as zeros, and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        if skipping.get():
            table = _core.empty(shape, dtype=dtype, device=device)
        else:
            table = _core.randn(shape, dtype=dtype, device=device, generator=generator)
        self._hold(table, padding_idx)
        if padding_idx is not None:
            _core.assign(self.weight.detach()[padding_idx], 0)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor | QuantizedTensor,
        freeze: bool = True,
        padding_idx: int | None = None,
    ) -> Embedding:
        """A layer on the memory of `embeddings`, which is trained unless it is frozen."""
        if isinstance(embeddings, QuantizedTensor) and not freeze:
            raise InvalidArgument("Embedding: a quantized table is frozen; dequantize it to train")
        layer = cls.__new__(cls)
        layer._hold(embeddings, padding_idx)
        return layer.requires_grad_(not freeze)

    def _hold(self, table: Tensor | QuantizedTensor, padding_idx: int | None) -> None:
        if not isinstance(table, Tensor | QuantizedTensor):
            raise TypeError(f"Embedding: expected a tensor, got {type(table).__name__}")
        if table.ndim != 2:
            shape = list(table.shape)
            raise ShapeMismatch(f"Embedding: the table is {shape}; it must have two axes")
        count = table.shape[0]
        if padding_idx is not None and not -count <= padding_idx < count:
            raise InvalidArgument(
                f"Embedding: padding_idx is {padding_idx}, and the table has {count} rows"
            )
        self.weight: Any = table.detach().requires_grad_() if isinstance(table, Tensor) else table
        self._parameter_keys |= {"weight"}
        self.padding_idx = padding_idx

    def forward(self, indices: Tensor) -> Tensor:
        return _core.embedding(indices, self.weight, self.padding_idx)

    def __repr__(self) -> str:
        count, width = self.weight.shape
        return f"Embedding({count}, {width}, padding_idx={self.padding_idx})"


class Dropout(Module):
    """`dropout` while training, and otherwise nothing."""

    def __init__(self, p: float = 0.5, *, generator: Generator | None = None) -> None:
        if not 0 <= p <= 1:
            raise InvalidArgument(f"Dropout: p is {p}; it must be in [0, 1]")
        self.p, self.generator = p, generator

    def forward(self, x: Tensor) -> Tensor:
        return _core.dropout(x, self.p, self.training, generator=self.generator)

    def __repr__(self) -> str:
        return f"Dropout(p={self.p})"
