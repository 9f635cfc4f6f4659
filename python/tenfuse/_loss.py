"""A linear layer and its cross-entropy, without all the logits in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import TraceError
from tenfuse._fused import Epilogue, traced

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["linear_cross_entropy"]

# The reduction, ignore_index, label_smoothing, z_loss and chunk_rows; then the text and the
# numbers of the traced logit_fn.
Settings = tuple[str, int, float, float, int, str, tuple[float, ...]]
LogitFunction = Callable[[Any], Any] | Epilogue | None


def traced_logit_fn(logit_fn: LogitFunction) -> tuple[str, tuple[float, ...]]:
    if logit_fn is None:
        return "", ()
    function = traced("linear_cross_entropy", logit_fn, 0, True)
    if function.result_count != 1:
        raise TraceError("linear_cross_entropy: logit_fn must return one value")
    return function._text, function._numbers


def linear_cross_entropy(
    x: TensorLike,
    weight: TensorLike,
    target: TensorLike,
    *,
    bias: TensorLike | None = None,
    class_weight: TensorLike | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_fn: LogitFunction = None,
    z_loss: float = 0.0,
    chunk_rows: int = 0,
) -> Tensor:
    """The cross-entropy of `logit_fn(linear(x, weight, bias))` over its last axis.

    `x` is [..., K], `weight` [classes, K] and `target` [...], not shifted. The result is float32,
    or float64 for float64. `class_weight`, `reduction`, `ignore_index` and `label_smoothing` are as
    for `cross_entropy`. Each row that is not ignored adds `z_loss` times its squared log-sum-exp.

    The logits exist for at most `chunk_rows` rows at once; by default, for about 1 GB of them. A
    mean or a sum that is recorded may compute its gradients at once: use `no_grad` to evaluate.
    """
    function = traced_logit_fn(logit_fn)
    settings = (reduction, ignore_index, label_smoothing, z_loss, chunk_rows, *function)
    inputs: Any = (x, weight, target, bias, class_weight)
    return _core._linear_cross_entropy(inputs, settings)
