"""The public functions: they check their arguments, follow autocast, and apply a layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tenfuse import Epilogue
from tenfuse._elementwise import checked_activation
from tenfuse._expr import python_number
from tenfuse._fused import traced, traced_activation
from tenfuse.torch import _layers
from tenfuse.torch._layers import Layer, Values
from tenfuse.torch._tape import apply

if TYPE_CHECKING:
    from tenfuse._hints import Activation

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _check(op: str, required: Values, optional: Values = ()) -> None:
    for value in (*required, *[each for each in optional if each is not None]):
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: expected a torch.Tensor, got {type(value).__name__}")


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return x.to(dtype) if x is not None and x.dtype in _AUTOCAST_DTYPES else x


def _narrowed(weight: Tensor, x: Tensor) -> Tensor:
    """A master weight, rounded to the dtype of a narrower `x`. Autocast has a dtype of its own."""
    is_wider = weight.dtype.itemsize > x.dtype.itemsize and weight.is_floating_point()
    if is_wider and x.is_floating_point() and _autocast_dtype(x) is None:
        return weight.to(x.dtype)
    return weight


def _activation(op: str, activation: Activation) -> str | Epilogue:
    if isinstance(checked_activation(op, activation), str):
        return str(activation)
    return traced_activation(op, activation)


def _only_result(layer: Layer, inputs: Values) -> Tensor:
    results: Sequence[Tensor] = apply(layer, inputs)
    return results[0]


def _dense(layer: Layer, inputs: Values, residual: Tensor | None) -> Tensor:
    if (dtype := _autocast_dtype(inputs[0])) is not None:
        inputs = [_cast(x, dtype) for x in inputs]
        if residual is not None and residual.dtype != inputs[0].dtype:
            # Autocast keeps a float32 residual stream in float32, and so must this.
            return _only_result(layer, (*inputs, None)) + residual
    result: Tensor = apply(layer, (*inputs, residual))[0]
    return result


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` in one kernel.

    `activation` is "none", "relu", "gelu" (the erf form), "gelu_tanh", "silu", "sigmoid" or "tanh";
    or, here and below, a function of one element, as for `fused_map`.
    """
    _check("linear", (x, weight), (bias, residual))
    layer = _layers.Linear(_activation("linear", activation))
    return _dense(layer, (x, weight, bias), residual)


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: Activation,
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """`linear(linear(x, w1, b1, activation), w2, b2) + residual`, fused across in backward.

    With `recompute`, nothing of the hidden size is kept for backward, which computes it again.
    """
    _check("mlp", (x, w1, w2), (b1, b2, residual))
    layer = _layers.Mlp(_activation("mlp", activation), recompute)
    return _dense(layer, (x, _narrowed(w1, x), b1, _narrowed(w2, x), b2), residual)


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: Activation = "silu",
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`.

    This is SwiGLU, or GeGLU with "gelu". With `recompute`, nothing of the hidden size is kept.
    """
    _check("gated_mlp", (x, w_gate, w_up, w_down), (residual,))
    layer = _layers.GatedMlp(_activation("gated_mlp", activation), recompute)
    return _dense(layer, (x, *[_narrowed(w, x) for w in (w_gate, w_up, w_down)]), residual)


def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int | None = None, interleaved: bool = False
) -> Tensor:
    """Turns the first R = `rotary_dim` features of `x`, [..., L, D], or all, in one pass.

    Each pair (a, b) becomes `(a * cos - b * sin, b * cos + a * sin)`. The pairs are (i, i + R/2),
    or (2i, 2i + 1) if `interleaved`. `cos` and `sin` end in [L, R/2], and have two axes or as many
    as `x`. They may also end in [L, R], with an entry for each feature. The result has the dtype of
    `x`, and its order of axes in memory.
    """
    _check("rotary_embedding", (x, cos, sin))
    return _only_result(_layers.Rotary(rotary_dim, interleaved), (x, cos, sin))


def softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`, which may also be given as `dim`."""
    _check("softmax", (x,))
    is_widened = x.is_cuda and _autocast_dtype(x) is not None
    source = _cast(x, torch.float32) if is_widened else x
    return _only_result(_layers.Softmax(axis if dim is None else dim), (source,))


def _kept_variable(value: Any, tensors: Sequence[Tensor]) -> Any:
    """A float that the compiler has seen change, as a tensor: it would fix each number anew."""
    # The compiler has imported this already; it takes too long for anybody else.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not tensors or not isinstance(value, float) or has_static_value(value):
        return value
    is_wide = any(x.dtype == torch.float64 for x in tensors)
    return tensors[0].new_ones((), dtype=torch.float64 if is_wide else torch.float32) * value


def _fused(op: str, fn: Any, a: Tensor | None, b: Tensor | None, operands: Values) -> Any:
    values = []
    for operand in operands:
        value = operand if isinstance(operand, Tensor) else python_number(operand)
        if value is None:
            raise TypeError(f"{op}: an operand is a torch.Tensor or a number, not {type(operand)}")
        values.append(value)
    if torch.compiler.is_compiling():
        tensors = [x for x in (a, *values) if isinstance(x, Tensor)]
        values = [_kept_variable(value, tensors) for value in values]
    epilogue = traced(op, fn, len(values), after_gemm=a is not None)
    return epilogue._shaped(apply(_layers.Fused(epilogue), (a, b, *values)))


def fused_matmul(
    a: Tensor, b: Tensor, fn: Callable[..., Any] | Epilogue, *operands: Tensor | float
) -> Any:
    """`fn(a @ b, *operands)` in one kernel, with a derived backward.

    `fn` uses tenfuse's elementwise functions, or PyTorch's of the same names. Operands are numbers,
    or tensors that broadcast to `a @ b`. Autocast converts `a` and `b` alone.
    """
    _check("fused_matmul", (a, b))
    dtype = _autocast_dtype(a)
    if dtype is not None:
        return _fused("fused_matmul", fn, _cast(a, dtype), _cast(b, dtype), operands)
    return _fused("fused_matmul", fn, a, b, operands)


def fused_map(fn: Callable[..., Any] | Epilogue, *operands: Tensor | float) -> Any:
    """`fn(*operands)` in one kernel, with a derived backward. The operands broadcast together."""
    return _fused("fused_map", fn, None, None, operands)
