"""Calls tenfuse on PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

from tenfuse import _core


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls any tenfuse function with PyTorch's tensors, which are not copied.

    It runs on PyTorch's current stream and allocator, so a CUDA graph can capture it, and its
    results are new PyTorch tensors. PyTorch's autograd does not see the call.
    """
    return _core._run_on_torch(function, *arguments)
