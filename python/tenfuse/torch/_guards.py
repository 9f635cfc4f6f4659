"""The checks, made at each call, that nothing could tell a fused route from the plain code.

`torch.compile` follows them too, and turns them into guards of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (torch.float64, *AUTOCAST_DTYPES)
MOST_AXES = 12
# Fusing saves passes over memory. Under this many elements, those take a GPU less time than a
# fused call takes the host.
LEAST_CUDA_ELEMENTS = 2**21
GPU_TYPES = ("cuda",)


class OwnMode(torch.overrides.TorchFunctionMode):
    """A mode that a route has entered, and that the routes inside it need not give way to."""


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def constant_in_graphs(function: Callable[[], bool]) -> Callable[[], bool]:
    """As `torch.compiler.assume_constant_result`, which takes a second to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_in_graphs
def _is_exporting() -> bool:
    """The Dynamo of PyTorch 2.11 takes the call for true, unless it is told to make it."""
    return torch.compiler.is_exporting()


def is_watched() -> bool:
    """Whether a tracer, a mode, a transform or a hook on all modules expects PyTorch's own ops."""
    if (
        _is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or has_global_hooks()
    ):
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    # `torch.fx` replaces it, and may give a block real tensors, such as a buffer.
    if nn.Module.__call__ is not nn.Module._wrapped_call_impl:
        return True
    # `torch.set_default_device` is a mode too, but concerns only the functions that make tensors.
    return bool(torch._C._len_torch_function_stack()) and any(
        type(mode) is not DeviceContext and not isinstance(mode, OwnMode)
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def recording_state() -> Any:
    """What changes inside a checkpoint, of either kind."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call of the module does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def is_waiting_for_a_loss(module: nn.Module) -> bool:
    """Whether it has the hooks that a model's route gives its head for the time of a call."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, "__module__", None) == "tenfuse.torch._head" for hook in hooks)


def is_ordinary(x: Any) -> bool:
    """Whether `x` is a dense tensor of PyTorch's own class, on a device that tenfuse has."""
    return (
        (type(x) is torch.Tensor or type(x) is nn.Parameter)
        and (x.is_cuda or x.is_cpu)
        and x.layout == torch.strided
        and not x.is_nested
        and x.ndim <= MOST_AXES
    )


def is_on_gpu(x: torch.Tensor) -> bool:
    return x.device.type in GPU_TYPES


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def is_small(x: torch.Tensor, elements: Any) -> Any:
    """Whether work on that many elements, on the device of `x`, is best left to PyTorch."""
    return x.is_cuda and elements < LEAST_CUDA_ELEMENTS


def can_multiply(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether PyTorch and tenfuse both take the two as operands of one GEMM."""
    if x.device != weight.device:
        return False
    if x.dtype == weight.dtype:
        return x.dtype in DTYPES
    return (
        x.dtype in AUTOCAST_DTYPES
        and weight.dtype in AUTOCAST_DTYPES
        and torch.is_autocast_enabled(x.device.type)
    )
