"""Puts a segment on PyTorch's tape: one `autograd.Function`, and one native call each way."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tenfuse.torch._bridge import check_untransformed
from tenfuse.torch._checkpoints import agreed
from tenfuse.torch._layers import Values
from tenfuse.torch._program import Program
from tenfuse.torch._tape import _any_requires_grad, _is_traced, _load_despite, direct_apply


def call_of(program: Program) -> Callable[..., Sequence[Tensor]]:
    """The function from the program's inputs to its outputs."""
    forward = program.native.forward

    def fused_segment(*inputs: Tensor) -> Any:
        is_native = not _is_traced(inputs) and forward_ad._current_level < 0
        if not agreed(program, is_native or None):
            return program.step_by_step(inputs)
        if torch.is_grad_enabled() and _any_requires_grad(*inputs):
            return _apply(program, *inputs)
        return forward(inputs, ())[0]

    return fused_segment


class Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Tensor) -> Any:
        outputs, constants, saved, ctx.tape = program.native.forward(inputs, ctx.needs_input_grad)
        ctx.program = program
        ctx.set_materialize_grads(False)
        # A derivative of higher order starts from the inputs, so it needs them all.
        ctx.save_for_backward(*inputs, *saved)
        if constants:
            ctx.mark_non_differentiable(*constants)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        try:
            saved = [*ctx.saved_tensors]
        except RuntimeError as error:
            ctx.excused = _unread(ctx, grads)
            saved = [*_load_despite(error, ctx, ctx.excused)]
        else:
            # What an earlier pass did without is no longer checked by PyTorch.
            if hasattr(ctx, "change") and any(map(operator.gt, ctx.excused, _unread(ctx, grads))):
                raise RuntimeError(ctx.change)
        if torch.is_grad_enabled() or _is_traced((*grads, *saved)):
            return None, *_by_repeating_forward(ctx, grads, saved)
        # The list is then their last owner, unless the graph is to be kept.
        ctx.maybe_clear_saved_tensors()
        try:
            return None, *ctx.program.native.backward(ctx.tape, grads, saved)
        except RuntimeError:
            check_untransformed("fuse_modules", grads)
            raise


_apply = direct_apply(Segment)


def _unread(ctx: Any, grads: Values) -> list[bool]:
    """For each input, whether no gradient that this pass has been asked for depends on it."""
    wanted = [node is not None and _will_run(node) for node, _ in ctx.next_functions]
    read = ctx.program.inputs_read([grad is not None for grad in grads], wanted)
    never = ctx.program.native.unread_inputs(ctx.tape)
    return [flag or index not in read for index, flag in enumerate(never)]


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` returns.
        return True


def _by_repeating_forward(ctx: Any, grads: Values, saved: Values) -> Values:
    """The inputs' gradients, on PyTorch's tape if it is recording."""
    if hasattr(ctx, "change"):
        raise RuntimeError(ctx.change)
    check_untransformed("fuse_modules", grads)
    needed, is_recorded = ctx.needs_input_grad[1:], torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gradient stops at an alias of its own, though one input may stem from another.
        inputs = [
            x.view_as(x) if flag else x.detach() for x, flag in zip(saved, needed, strict=False)
        ]
        outputs = ctx.program.step_by_step(inputs)
    seeded = [i for i, grad in enumerate(grads) if grad is not None and outputs[i].requires_grad]
    found = torch.autograd.grad(
        [outputs[i] for i in seeded],
        [x for x, flag in zip(inputs, needed, strict=True) if flag],
        [grads[i] for i in seeded],
        create_graph=is_recorded,
        allow_unused=True,
    )
    gradients = iter(found)
    return [next(gradients) if flag else None for flag in needed]
