"""Lets a fused function say `torch.tanh(x)`, `F.gelu(x)` or `x.clamp(0, 6)`."""

from collections.abc import Callable

import tenfuse as tn
from tenfuse._expr import TORCH_SPELLINGS, Expr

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


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    return tn.activate("gelu" if approximate == "none" else f"gelu_{approximate}", x)


def _round(x: Expr, *, decimals: int = 0) -> Expr:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return tn.round(x)
    return tn.round(x * scale) / scale if decimals > 0 else tn.round(x / scale) * scale


def _with_inplace(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def spelling(x: Expr, *rest: float, inplace: bool = False, **keywords: float) -> Expr:
        result = function(x, *rest, **keywords)
        if inplace:  # Later uses of `x` see the result.
            x._index = result._index
        return result

    return spelling


def register() -> None:
    TORCH_SPELLINGS.update(
        {name: getattr(tn, name) for name in _SAME_NAME}
        | {arc + name: getattr(tn, f"a{name}") for arc in ("a", "arc") for name in _INVERSES},
        neg=tn.negative,
        sub=tn.subtract,
        mul=tn.multiply,
        div=tn.divide,
        eq=tn.equal,
        ne=tn.not_equal,
        lt=tn.less,
        le=tn.less_equal,
        gt=tn.greater,
        ge=tn.greater_equal,
        clamp=tn.clip,
        to=Expr.astype,
        gelu=_gelu,
        round=_round,
        fix=tn.trunc,
        bitwise_not=tn.bitwise_invert,
        leaky_relu=_with_inplace(tn.leaky_relu),
        elu=_with_inplace(tn.elu),
        relu=_with_inplace(tn.relu),
        silu=_with_inplace(tn.silu),
    )
