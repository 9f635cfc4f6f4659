"""The fused layer as a module, and the pass that puts it into a model."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from tenfuse._elementwise import checked_activation
from tenfuse.torch._functional import linear

_ACTIVATIONS = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with an activation and a residual in the product's kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "none",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = checked_activation("Linear", activation)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation, residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


def fuse_modules(model: nn.Module) -> int:
    """Fuses each Linear and the activation after it, in every `nn.Sequential` of `model`.

    It works in place, and returns the number of pairs. The Linear's place gets a `Linear` with the
    same parameters and attributes, and the activation's an `nn.Identity`, so state-dict keys stay
    as they are and an optimizer carries on.

    A pair is left alone if either module has a hook, is a subclass or has a `forward` of its own,
    if the Sequential has its own `forward`, `__call__` or `__iter__`, or if the parameters are not
    ordinary ones on the CPU or on CUDA.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse_modules: expected a torch.nn.Module, got {type(model).__name__}")
    count = 0
    for sequence in [module for module in model.modules() if _runs_in_order(module)]:
        for (name, first), (next_name, second) in itertools.pairwise(
            dict(sequence._modules).items()
        ):
            activation = _activation_of(second)
            if activation and isinstance(first, nn.Linear) and _is_plain_linear(first):
                setattr(sequence, name, _fused(first, activation))
                setattr(sequence, next_name, nn.Identity().train(first.training))
                count += 1
    return count


def _runs_in_order(module: nn.Module) -> bool:
    return "forward" not in vars(module) and all(
        getattr(type(module), method, None) is getattr(nn.Sequential, method)
        for method in ("__call__", "forward", "__iter__")
    )


def _has_hooks(owner: object) -> bool:
    return any(value for name, value in vars(owner).items() if name.endswith("_hooks"))


def _is_untouched(module: nn.Module) -> bool:
    """Whether nothing has been attached that a replacement would lose."""
    # PyTorch's source file of `Module` holds the hooks that apply to every module.
    has_hooks = _has_hooks(module) or _has_hooks(nn.modules.module)
    has_members = bool(module._modules or module._buffers)
    return not (has_hooks or has_members or "forward" in vars(module))


def _activation_of(module: nn.Module | None) -> str | None:
    if module is None or not _is_untouched(module) or module._parameters:
        return None
    if type(module) is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    return _ACTIVATIONS.get(type(module))


def _is_plain_linear(module: nn.Linear) -> bool:
    parameters = [each for each in module._parameters.values() if each is not None]
    return (
        type(module) is nn.Linear
        and _is_untouched(module)
        and "activation" not in vars(module)
        and set(module._parameters) == {"weight", "bias"}
        and all(
            type(each) is nn.Parameter
            and each.layout == torch.strided
            and each.dtype in _DTYPES
            and each.device.type in ("cpu", "cuda")
            for each in parameters
        )
    )


def _fused(source: nn.Linear, activation: str) -> Linear:
    # On the meta device this takes no memory, and draws no random numbers.
    fused = Linear(source.in_features, source.out_features, device="meta", activation=activation)
    fused.weight, fused.bias = source.weight, source.bias
    vars(fused).update(
        {name: value for name, value in vars(source).items() if name not in vars(fused)}
    )
    return fused.train(source.training)
