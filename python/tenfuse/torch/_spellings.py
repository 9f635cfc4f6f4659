"""Lets a fused function say `torch.tanh(x)`, `F.gelu(x)` or `x.clamp(0, 6)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tenfuse as tn
from tenfuse._expr import TORCH_SPELLINGS, Expr, not_elementwise

_SAME_NAME = (
    *("abs", "sign", "exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "negative"),
    *("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum", "where", "clip"),
    *("positive", "real", "conj", "square", "reciprocal", "rsqrt", "hypot", "tan", "sinh", "cosh"),
    *("exp2", "expm1", "log1p", "log2", "log10", "logaddexp", "softplus", "floor", "ceil", "trunc"),
    *(
        "floor_divide",
        "remainder",
        "isnan",
        "isinf",
        "isfinite",
        "signbit",
        "copysign",
        "nextafter",
    ),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
    *("logical_not", "logical_and", "logical_or", "logical_xor"),
)
# PyTorch has each of these with the prefixes "a" and "arc".
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
# The activation for each of GELU's `approximate`.
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    return tn.activate(GELUS.get(approximate, f"gelu_{approximate}"), x)


def _round(x: Expr, *, decimals: int = 0) -> Expr:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return tn.round(x)
    return tn.round(x * scale) / scale if decimals > 0 else tn.round(x / scale) * scale


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if rounding_mode != "trunc":
        raise tn.InvalidArgument(f"div: rounding_mode is {rounding_mode!r}; use floor or trunc")
    size = abs(a) // abs(b)
    return tn.where((a < 0) ^ (b < 0), -size, size)


def _to(x: Expr, dtype: object) -> Expr:
    return x.astype(dtype)


def _full_like(x: Expr, fill_value: float, *, dtype: object = None, device: object = None) -> Any:
    number = x._trace.capture(fill_value)
    # The selection gives it the type of `x`, which is not known yet.
    return tn.where(x._trace.capture(True), number, x) if dtype is None else number.astype(dtype)


def _new_full(x: Expr, size: Any, fill_value: float, **options: Any) -> Any:
    if tuple(size) not in ((), (1,)):
        raise not_elementwise(f"new_full, new_ones or new_zeros with the size {tuple(size)}")
    return _full_like(x, fill_value, **options)


def _of_two(name: str, function: Callable[..., Expr]) -> Callable[..., Expr]:
    """`torch.max` and `torch.min` reduce, unless they are given another tensor."""

    def spelling(x: Expr, *rest: Any, **keywords: Any) -> Expr:
        if len(rest) != 1 or keywords or not hasattr(rest[0], "abs"):
            raise not_elementwise(name)
        return function(x, rest[0])

    return spelling


def _with_inplace(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def spelling(x: Expr, *rest: float, inplace: bool = False, **keywords: float) -> Expr:
        result = function(x, *rest, **keywords)
        if inplace:  # Later uses of `x` see the result.
            x._index = result._index
        return result

    return spelling


def _reduction(op: str) -> Callable[..., Expr]:
    return lambda x, *rest, **keywords: x._reduced(op, *rest, **keywords)


def register() -> None:
    TORCH_SPELLINGS.update(
        {name: getattr(tn, name) for name in _SAME_NAME}
        | {arc + name: getattr(tn, f"a{name}") for arc in ("a", "arc") for name in _INVERSES},
        sum=_reduction("sum"),
        amax=_reduction("max"),
        amin=_reduction("min"),
        logsumexp=_reduction("logsumexp"),
        neg=tn.negative,
        sub=tn.subtract,
        mul=tn.multiply,
        div=_divide,
        true_divide=tn.divide,
        eq=tn.equal,
        ne=tn.not_equal,
        lt=tn.less,
        le=tn.less_equal,
        gt=tn.greater,
        ge=tn.greater_equal,
        clamp=tn.clip,
        clamp_min=lambda x, min: tn.clip(x, min, None),
        clamp_max=lambda x, max: tn.clip(x, None, max),
        max=_of_two("max", tn.maximum),
        min=_of_two("min", tn.minimum),
        full_like=_full_like,
        ones_like=partial(_full_like, fill_value=1),
        zeros_like=partial(_full_like, fill_value=0),
        new_full=_new_full,
        new_ones=partial(_new_full, fill_value=1),
        new_zeros=partial(_new_full, fill_value=0),
        unsqueeze=lambda x, dim: x._trace.unsqueeze(x, dim),
        to=_to,
        detach=Expr.detach,
        masked_fill=Expr.masked_fill,
        gelu=_gelu,
        round=_round,
        fix=tn.trunc,
        bitwise_not=tn.bitwise_invert,
        leaky_relu=_with_inplace(tn.leaky_relu),
        elu=_with_inplace(tn.elu),
        relu=_with_inplace(tn.relu),
        silu=_with_inplace(tn.silu),
    )
