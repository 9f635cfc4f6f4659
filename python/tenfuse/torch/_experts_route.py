"""The route of a mixture's experts, for modules that `transformers` has opened to its registry.

Such a module declares how its weights lie, and promises that any registered implementation computes
what its own loop does. So this needs no trace, which the loop's branches would defeat.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from tenfuse._errors import TraceError
from tenfuse._fused import Epilogue
from tenfuse.torch._checkpoints import agreed
from tenfuse.torch._experts import moe
from tenfuse.torch._guards import can_multiply, is_intercepted, is_ordinary, is_small, is_watched
from tenfuse.torch._takeover import Route

_REGISTRY = "transformers.integrations.moe"
# Those that it ships. A user who has chosen another gets that.
_STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm")
_DECLARED = {"has_gate": True, "has_bias": False}
_OPTIONAL = {"is_concatenated": True, "has_post_expert_norm": False, "_is_expert_parallel": False}


def is_experts_class(kind: Any) -> bool:
    """Whether the class's `forward` is the registry's own dispatcher."""
    forward = getattr(vars(kind).get("_unfused_class", kind), "forward", None)
    return getattr(forward, "__globals__", {}).get("__name__") == _REGISTRY


class ExpertsRoute(Route):
    def __init__(self, module: nn.Module) -> None:
        activation: Any = getattr(module, "act_fn", None)
        self.kind = type(activation) if _is_elementwise(activation) else None

    def run(self, forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
        is_fused = (
            len(args) == 3
            and not (kwargs or is_watched() or self.obstacle(module))
            and _fits(*args, module.gate_up_proj, module.down_proj)
        )
        if not (is_fused if torch.compiler.is_compiling() else agreed(self, is_fused or None)):
            return forward(module, *args, **kwargs)
        (x, ids, shares), gate_up, down = args, module.gate_up_proj, module.down_proj
        if module.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        gate, up = gate_up.chunk(2, 1)
        return moe(x, gate, up, down, ids, shares, module.act_fn).to(x.dtype)

    def describe(self, module: nn.Module) -> list[str]:
        obstacle = self.obstacle(module)
        return [f"left: {obstacle}" if obstacle else "fused: moe"]

    def obstacle(self, module: Any) -> str | None:
        """Why `moe` does not compute what the module does, if it does not."""
        if module.config._experts_implementation not in _STOCK:
            return "another implementation of its experts has been chosen"
        if any(getattr(module, name, None) != value for name, value in _DECLARED.items()) or any(
            getattr(module, name, value) != value for name, value in _OPTIONAL.items()
        ):
            return "its experts are not plain gated MLPs on one device"
        if type(module)._apply_gate is not sys.modules[_REGISTRY]._default_apply_gate:
            return "it has a gate of its own"
        activation = getattr(module, "act_fn", None)
        if "_apply_gate" in vars(module) or type(activation) is not self.kind:
            return "its activation is not known to be elementwise"
        if isinstance(activation, nn.Module) and is_intercepted(activation):
            return "its activation has a hook or a replaced forward"
        return None


def _is_elementwise(activation: Any) -> bool:
    if not isinstance(activation, nn.Module) or is_intercepted(activation):
        return False
    try:
        Epilogue(activation, 1)
    except (TraceError, TypeError, AttributeError):
        return False
    return not list(activation.parameters())


def _fits(x: Tensor, ids: Tensor, shares: Tensor, *weights: Tensor) -> bool:
    if not all(is_ordinary(each) for each in (x, ids, shares, *weights)):
        return False
    if not torch.compiler.is_compiling() and is_small(x, x.numel()):
        return False
    is_routing = ids.dtype in (torch.int64, torch.int32) and shares.is_floating_point()
    return is_routing and x.ndim == 2 and all(can_multiply(x, each) for each in weights)
