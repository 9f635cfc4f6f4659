"""The sizes of a GEMM, and a GEMM whose kernel is selected once and run many times."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tenfuse import _core
from tenfuse._core import ArchSku, EpilogueKind, LayoutSku, Tensor
from tenfuse._fused import Epilogue

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, TensorLike

__all__ = [
    "GemmDescriptor",
    "GemmPlan",
    "GemmPreference",
    "GemmSku",
    "GemmTile",
    "MatmulPlan",
    "OperandSpec",
    "plan_matmul",
]


class MatmulPlan(NamedTuple):
    """The sizes of `a @ b`. A vector counts as one row of `a`, or one column of `b`."""

    batch_shape: tuple[int, ...]
    batch: int
    m: int
    k: int
    n: int
    a_batch_strides: tuple[int, ...]
    """Per batch axis, in elements of a contiguous operand; 0 where it is broadcast."""
    b_batch_strides: tuple[int, ...]
    out_shape: tuple[int, ...]


def plan_matmul(shape_a: Sequence[int], shape_b: Sequence[int]) -> MatmulPlan:
    """The sizes of a GEMM of these shapes. Raises ShapeMismatch or BroadcastIncompatible."""
    return MatmulPlan(*_core._plan_matmul(shape_a, shape_b))


class OperandSpec(NamedTuple):
    """The shape and dtype of a custom epilogue's contiguous operand."""

    shape: Sequence[int]
    dtype: DTypeLike = "float32"


class GemmDescriptor(NamedTuple):
    """A GEMM of dense operands: A is [m, k] and B is [k, n], each after `batch` if given."""

    m: int
    n: int
    k: int
    batch: int | None = None
    dtype: DTypeLike = "float32"
    out_dtype: DTypeLike | None = None
    """Of the result, a built-in epilogue's bias and its residual; by default that of `matmul`."""
    layout: LayoutSku | str = LayoutSku.Rrr
    epilogue: EpilogueKind | str = EpilogueKind.Identity
    custom: Epilogue | None = None
    """A function of one result, which makes the kind `Custom`."""
    operands: Sequence[OperandSpec] = ()
    device: str = "cpu"


class GemmPreference(NamedTuple):
    """Wishes about a kernel."""

    arch: ArchSku | str | None = None
    """Pins the CUDA kernel family. One that cannot serve the problem raises InvalidArgument."""
    allow_tf32: bool = False


class GemmTile(NamedTuple):
    """The block of the output that a kernel works on."""

    m: int
    n: int
    k: int


class GemmSku(NamedTuple):
    """What the backend chose."""

    layout: LayoutSku
    arch: ArchSku | None
    """Set on CUDA."""
    target: str
    """The kernel family in words: "avx2", "sm90a", "wgsl"."""
    epilogue: EpilogueKind
    tile: GemmTile
    reason: str


class GemmPlan:
    """A GEMM whose kernel is selected once and run many times. It is not differentiable."""

    def __init__(self, descriptor: GemmDescriptor, preference: GemmPreference | None = None):
        if not isinstance(descriptor, GemmDescriptor):
            raise TypeError(f"GemmPlan: expected a GemmDescriptor, got {type(descriptor).__name__}")
        if not isinstance(descriptor.custom, Epilogue | None):
            raise TypeError("GemmPlan: custom must be an Epilogue: wrap the function in one")
        self.descriptor = descriptor
        custom = descriptor.custom._native if descriptor.custom else None
        self._plan = _core._GemmPlan(descriptor, custom, preference or GemmPreference())

    @property
    def sku(self) -> GemmSku:
        """The kernel that was chosen, and why."""
        layout, arch, target, epilogue, tile, reason = self._plan.sku()
        return GemmSku(layout, arch, target, epilogue, GemmTile(*tile), reason)

    def pack_weight(self, b: TensorLike) -> None:
        """Takes a copy of B, in the form that the kernel reads fastest. Later runs use it."""
        self._plan.pack_weight(b)

    def run(
        self, a: TensorLike, b: TensorLike | None = None, operands: Iterable[TensorLike] = ()
    ) -> Tensor:
        """Runs the GEMM. `b` is None after `pack_weight`.

        `operands` are the bias and then the residual, or those of a custom epilogue.
        """
        return self._plan.run(a, b, operands)

    def run_pointers(
        self, *, a: int, b: int = 0, operands: Sequence[int] = (), out: int, stream: int = 0
    ) -> None:
        """Runs on addresses of the plan's device, aligned to 16 bytes, and on a `CUstream`.

        Nothing can check an address: as with `ctypes`, a wrong one can end the process.
        """
        self._plan.run_pointers(a, b, operands, out, stream)
