"""Calls tenfuse on PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

import torch

from tenfuse import _core

_core._find_openmp(torch._C.__file__)


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls any tenfuse function with PyTorch's tensors, which are not copied.

    It runs on PyTorch's threads, current stream and allocator, so a CUDA graph can capture it. Its
    results are new PyTorch tensors. PyTorch's autograd does not see the call.
    """
    return _core._run_on_torch(function, *arguments)
