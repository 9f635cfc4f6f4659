"""Lets a fused function say `torch.tanh(x)`, `F.gelu(x)` or `x.clamp(0, 6)`."""

from collections.abc import Callable

import tenfuse as tn
from tenfuse._expr import TORCH_SPELLINGS, Expr

_SAME_NAME = (
    *("abs", "sign", "exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "negative"),
    *("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum", "where", "clip"),
)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    return tn.activate("gelu" if approximate == "none" else f"gelu_{approximate}", x)


def _with_inplace(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    def spelling(x: Expr, inplace: bool = False) -> Expr:
        result = function(x)
        if inplace:  # Later uses of `x` see the result.
            x._index = result._index
        return result

    return spelling


def register() -> None:
    TORCH_SPELLINGS.update(
        {name: getattr(tn, name) for name in _SAME_NAME},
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
        square=lambda x: x * x,
        relu=_with_inplace(tn.relu),
        silu=_with_inplace(tn.silu),
    )
