"""Compiles the GPU kernels of a model's loss while its first call is still in the blocks."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

import torch
from torch import nn

import tenfuse as tn
from tenfuse._core import _run_on_torch as run
from tenfuse._loss import traced_logit_fn
from tenfuse.torch._functional import _autocast_dtype
from tenfuse.torch._guards import AUTOCAST_DTYPES, is_capturing, is_on_gpu, is_ordinary, is_small
from tenfuse.torch._loss import LinearCrossEntropy


def start_compiling(head: nn.Linear, labels: Any) -> threading.Thread | None:
    """Takes a plain mean loss both ways on zeros, while the blocks are traced and compiled.

    Its GPU kernels take longer to compile than theirs, and any other loss shares most of them.
    """
    weight, bias = head.weight, head.bias
    if not (is_ordinary(labels) and is_on_gpu(weight) and weight.dtype in AUTOCAST_DTYPES):
        return None
    if is_small(weight, labels.numel() * len(weight)) or is_capturing(weight.device):
        return None
    stream = torch.cuda.current_stream(weight.device) if weight.is_cuda else None
    dtype = _autocast_dtype(weight) or weight.dtype
    wanted = True, weight.requires_grad, False, bias is not None and bias.requires_grad, False

    def rehearse() -> None:
        layer = LinearCrossEntropy(("mean", -100, 0.0, 0.0, 0, *traced_logit_fn(None)), False)
        # The call itself reports these, if they are its errors too.
        with suppress(torch.OutOfMemoryError, tn.Error), torch.cuda.stream(stream), torch.no_grad():
            x = weight.new_zeros((labels.numel(), weight.shape[1]), dtype=dtype)
            inputs = x, weight.to(dtype), x.new_zeros(len(x), dtype=torch.int64), bias, None
            loss, *kept = run(layer.forward, inputs, wanted)
            run(layer.backward, [loss], inputs, kept, wanted)

    thread = threading.Thread(target=rehearse, name="tenfuse: the loss's kernels")
    try:
        thread.start()
    except RuntimeError:  # The interpreter is ending.
        return None
    return thread
