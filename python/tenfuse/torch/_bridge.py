"""Calls tenfuse on PyTorch's tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

from tenfuse import _core

_core._find_openmp(torch._C.__file__)


def check_untransformed(op: str, values: Iterable[Any]) -> None:
    """Raises for a tensor that `torch.func` differentiates or batches."""
    kinds = torch._C._functorch
    tests = kinds.is_gradtrackingtensor, kinds.is_batchedtensor, kinds.is_legacy_batchedtensor
    if any(test(x) for x in values if isinstance(x, torch.Tensor) for test in tests):
        raise NotImplementedError(
            f"{op}: tenfuse.torch's functions do not work under torch.func's grad, vjp or vmap; "
            "use torch.autograd.grad, or PyTorch's own ops there"
        )


class _WithoutGradient(torch.autograd.Function):
    """Ties a result to the arguments, so that a backward pass cannot go round it in silence."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> None:
        raise NotImplementedError(
            "run: its results have no gradient; detach its arguments or use no_grad to treat them "
            "as constants, or call fused_map or another function of tenfuse.torch"
        )


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls any tenfuse function with PyTorch's tensors, which are not copied.

    It runs on PyTorch's threads, current stream and allocator, so a CUDA graph can capture it. Its
    results are new PyTorch tensors. They have no gradient: a backward pass that needs one raises.
    """
    tensors = [x for x in _pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    check_untransformed("run", tensors)
    results = _core._run_on_torch(function, *arguments)
    if any(x.requires_grad for x in tensors) or torch.autograd.forward_ad._current_level >= 0:
        for result in _pytree.tree_leaves(results):
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                _WithoutGradient.apply(result, *tensors)
    return results
