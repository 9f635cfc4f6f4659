"""`fuse_modules`, its undoing, and its report."""

from __future__ import annotations

from torch import nn

from tenfuse.torch._experts_route import ExpertsRoute, is_experts_class
from tenfuse.torch._head import HeadRoute, head_route
from tenfuse.torch._sequential import SequentialRoute, has_pairs
from tenfuse.torch._takeover import hand_back, obstacle, own_class, route_of, take_over
from tenfuse.torch._tracing import GraphCache, TracedRoute

# PyTorch's tools look its other classes up by their exact type, as quantization does.
_PYTORCHS_BLOCKS = (nn.Sequential, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
# More layers with parameters than this make a model, whose trace would take long.
_MOST_LAYERS = 40


def fuse_modules(model: nn.Module, *, loss: bool = True) -> int:
    """Lets the blocks of `model` run their GEMMs, and the elementwise work after them, fused.

    It works in place, and returns the number of modules that it took over. What a block computes
    is known only at its first call, so some of them may turn out to have nothing to fuse: `explain`
    tells. Children, parameters and state-dict keys stay as they are, and a module runs its own code
    whenever the fused route might differ from it, as under a hook or a tracer.

    With `loss`, a model that is given labels fuses its last projection with the cross-entropy, and
    computes its logits on first use. That use must come before the head's weight changes.
    """
    _check("fuse_modules", model)
    count, graphs = 0, GraphCache()
    for module in model.modules():
        if not loss and isinstance(route_of(module), HeadRoute):
            hand_back(module)
        if route_of(module) is not None or obstacle(module):
            continue
        if is_experts_class(own_class(module)):
            take_over(module, ExpertsRoute(module))
            count += 1
        elif _is_block(module):
            take_over(module, SequentialRoute() if has_pairs(module) else TracedRoute(graphs))
            count += 1
        elif loss and (route := head_route(module)):
            take_over(module, route)
            count += 1
    return count


def unfuse_modules(model: nn.Module) -> int:
    """Undoes `fuse_modules` in place, and returns the number of modules that it handed back."""
    _check("unfuse_modules", model)
    return sum(hand_back(module) for module in model.modules())


def explain(model: nn.Module) -> str:
    """What is fused in `model`, and what is left and why, one line for each."""
    _check("explain", model)
    if "_orig_mod" in model._modules and not any(map(route_of, model.modules())):
        return "the model is torch.compile's; explain reports on fuse_modules alone"
    lines, described = [], set()
    for name, module in model.named_modules():
        if isinstance(route := route_of(module), HeadRoute | ExpertsRoute):
            findings = route.describe(module)
        elif route is not None and "forward" not in vars(module):
            findings = route.describe(module)
            if findings or module in described:
                described.update(module.modules())
            else:
                findings = ["not traced: it has not been called, or only under another tracer"]
        elif _is_block(module):
            findings = [f"left: {obstacle(module) or 'fuse_modules has not taken it over'}"]
        elif (reason := obstacle(module)) and head_route(module):
            findings = [f"left its loss: {reason}"]
        else:
            continue
        lines += [f"{name or 'the model'} ({type(module).__name__}): {each}" for each in findings]
    return "\n".join(lines) or "the model has no block with a GEMM to fuse"


def _check(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: expected a torch.nn.Module, got {type(model).__name__}")


def _is_block(module: nn.Module) -> bool:
    """Whether the module is worth a look. This decides what is tried, never what is fused."""
    base = own_class(module)
    if base.__module__.startswith("torch.") and base not in _PYTORCHS_BLOCKS:
        return False
    if has_pairs(module):
        return True
    # A layer, with or without an adapter around it, is fused as a part of its parent.
    if _is_projection(module) or base.forward is nn.Module.forward:
        return False
    ranks = [x.ndim for x in module._parameters.values() if x is not None]
    inside = list(module.modules())
    may_be_a_norm = ranks == [1] and len(inside) == 1
    if not (may_be_a_norm or ranks.count(2) >= 2 or any(map(_is_projection, inside))):
        return False
    return sum(bool(each._parameters) for each in inside) <= _MOST_LAYERS and not any(
        isinstance(each, nn.Embedding) or _is_stack(each) for each in inside
    )


def _is_projection(module: nn.Module) -> bool:
    """Whether the module, or one that it stands for, has a matrix as its `weight`."""
    # Reading a computed weight may have effects: spectral normalization takes a step.
    is_computed = isinstance(getattr(type(module), "weight", None), property)
    owners = module.modules() if is_computed else [module]
    weights = [each._parameters.get("weight") for each in owners]
    return any(x is not None and not nn.parameter.is_lazy(x) and x.ndim == 2 for x in weights)


def _is_stack(module: nn.Module) -> bool:
    """Whether it repeats a block, which is then traced once rather than once for each place."""
    blocks = sum(bool(each._modules) and not _is_projection(each) for each in module.children())
    if isinstance(module, nn.Sequential):
        return blocks > 1
    return isinstance(module, nn.ModuleList) and blocks > 0
