"""Limits on gradients. None of these waits for the device, so a captured step may call them."""

from collections.abc import Iterable

from tenfuse import _core
from tenfuse._core import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_", "get_total_norm"]


def _listed(tensors: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def get_total_norm(tensors: Tensor | Iterable[Tensor], norm_type: float = 2) -> Tensor:
    """The norm of all the tensors as one vector. `norm_type` is above 0, and may be infinite."""
    return _core._get_total_norm(_listed(tensors), float(norm_type))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    """Scales the gradients in place so that their total norm is at most `max_norm`.

    Returns the norm from before. If that is not finite, neither are the gradients afterwards.
    """
    return _core._clip_grad_norm(_listed(parameters), max_norm, float(norm_type))


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limits each element of the gradients to ±`clip_value`, in place."""
    _core._clip_grad_value(_listed(parameters), clip_value)
