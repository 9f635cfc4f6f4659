"""Puts a layer on PyTorch's tape.

An eager call goes through an `autograd.Function`, which costs a fraction of a registered operator's
host time. Where PyTorch is tracing, the operator takes over. Both share their backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from tenfuse._core import _are_plain, _layer_backward_on_torch, _layer_forward_on_torch
from tenfuse._core import _run_on_torch as run
from tenfuse.torch import _higher_order, _operators
from tenfuse.torch._bridge import check_untransformed
from tenfuse.torch._layers import LAYERS, Dense, Flags, Layer, Values

_any_requires_grad = torch._C._any_requires_grad
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_in_dynamo = torch.compiler.is_dynamo_compiling
_functorch_is_active = torch._C._are_functorch_transforms_active
# `torch.jit.trace` is on its way out of PyTorch.
_jit_trace = getattr(torch._C, "_get_tracing_state", lambda: None)


def _is_traced(values: Values) -> bool:
    """Whether something watches the call, or a tensor has no memory of its own."""
    return bool(
        torch.compiler.is_compiling()
        or not _are_plain(*values)
        or _dispatch_modes()
        or _functorch_is_active()
        or _jit_trace()
    )


class StoredWeight(torch.Tensor):
    """A tensor whose values lie in another form, and which knows how a layer reads them."""

    @staticmethod
    def apply_layer(layer: Layer, inputs: Values) -> Values:
        raise NotImplementedError


def apply(layer: Any, inputs: Values) -> Values:
    """The layer's results."""
    is_traced = _is_traced(inputs)
    if layer.is_native and not is_traced and forward_ad._current_level < 0:
        return (apply_natively(layer, *inputs),)
    if torch.is_grad_enabled():
        needed = [x is not None and getattr(x, "requires_grad", False) for x in inputs]
    else:
        needed = [False] * len(inputs)
    if is_traced:
        for value in inputs:
            if isinstance(value, StoredWeight):
                return value.apply_layer(layer, inputs)
        if forward_ad._current_level >= 0:  # An operator would give zero tangents.
            raise NotImplementedError(f"{layer.name}: there is no forward-mode derivative")
        if not torch.compiler.is_compiling():
            check_untransformed(layer.name, inputs)
        outputs = _operators.call_forward(layer, inputs, _computed(layer, needed))
        return outputs[: layer.result_count]
    # In forward mode the Function raises, where a plain call would drop the tangents in silence.
    if True in needed or forward_ad._current_level >= 0:
        results: Values = _apply_eager(layer, _computed(layer, needed), *inputs)
    else:
        results = run(layer.results, inputs)
    return results


def apply_natively(layer: Dense, *inputs: Any) -> Any:
    """The result, for ordinary tensors that nothing watches."""
    if torch.is_grad_enabled() and _any_requires_grad(*inputs):
        return _apply_native(layer, *inputs)
    return _layer_forward_on_torch(layer.name, layer.activation, False, *inputs)[0]


def _computed(layer: Layer, needed: Flags) -> Flags:
    """The gradients that take a kernel."""
    return [*needed[:-1], False] if layer.has_residual else needed


def _save(ctx: Any, layer: Layer, wanted: Flags, inputs: Values, outputs: Values | None) -> None:
    """Without `outputs`, backward computes them again."""
    ctx.call = layer, wanted, outputs is None
    ctx.set_materialize_grads(False)
    if True in wanted:
        _higher_order.save(ctx, inputs if outputs is None else layer.saved(inputs, outputs, wanted))


def _load(ctx: Any) -> Values:
    """What was saved. As for PyTorch's ops, what backward does not read may have changed."""
    layer, wanted, repeats_forward = ctx.call
    if repeats_forward or torch.is_grad_enabled():
        if hasattr(ctx, "change"):
            raise RuntimeError(ctx.change)
        return _higher_order.load(ctx)
    try:
        return _higher_order.load(ctx)
    except RuntimeError as error:
        return _load_despite(error, ctx, layer.unread(wanted))


def _load_despite(error: RuntimeError, ctx: Any, unread: Flags) -> Values:
    """Raises the error, unless it is about a change to a tensor that backward does not read."""
    if "modified by an inplace" not in str(error) or hasattr(ctx, "change"):
        raise error
    ctx.change = str(error)
    # PyTorch does not check the version of a saved tensor that has hooks.
    for saved, is_unread in zip(ctx._raw_saved_tensors, unread, strict=False):
        if is_unread and saved.data is not None:
            saved.register_hooks(torch.Tensor.detach, torch.Tensor.detach)
    return _higher_order.load(ctx)


def _gradients(ctx: Any, grads: Values, needed: Flags, values: Values | None = None) -> Values:
    """A gradient or None for each input. Under a checkpoint, `values` can be loaded only once."""
    layer, wanted, repeats_forward = ctx.call
    count = len(wanted)
    gradients: Values = [None] * count
    if True in wanted and any(grad is not None for grad in grads):
        values = values or _load(ctx)
        if repeats_forward:
            values = layer.saved(values, _operators.call_forward(layer, values, wanted), wanted)
        inputs, saved = values[:count], values[count:]
        if torch.is_grad_enabled():
            gradients = _higher_order.layer_gradients(layer, grads, inputs, wanted)
        elif _is_traced((*grads, *values)):
            check_untransformed(layer.name, grads)
            gradients = _operators.call_backward(layer, grads, inputs, saved, wanted)
        else:
            found = run(layer.backward, grads, inputs, saved, wanted)
            gradients = [grads[each] if type(each) is int else each for each in found]
    if layer.has_residual:
        # PyTorch sums a gradient to its input's shape, and converts it to its dtype.
        return [*gradients[: count - 1], grads[0] if needed[-1] else None]
    return gradients


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, wanted: Flags, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = run(_operators.forward_step, layer, inputs, wanted)
        _save(ctx, layer, wanted, inputs, outputs)
        return tuple(outputs[: layer.result_count])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads, ctx.needs_input_grad[2:])


class _Native(torch.autograd.Function):
    """`_Eager` in one native call each way, and as little Python as will do."""

    @staticmethod
    def forward(ctx: Any, layer: Dense, *inputs: Any) -> Any:
        wanted = ctx.needs_input_grad[1:]
        keeps = True in wanted[:-1]
        outputs = _layer_forward_on_torch(
            layer.name, layer.activation, keeps and not layer.recompute, *inputs
        )
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        if keeps:
            ctx.save_for_backward(*layer.saved(inputs, outputs, wanted))
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        layer, needed, values = ctx.layer, ctx.needs_input_grad[1:], None
        # Less than `_is_traced`, as each call is slow on a GPU's autograd thread, which has just
        # woken. After a plain forward pass, `torch.func` shows in the gradient.
        if not (grad is None or torch.is_grad_enabled() or _dispatch_modes() or _is_in_dynamo()):
            try:
                values = ctx.saved_tensors
            except RuntimeError as error:
                values = _load_despite(error, ctx, layer.unread(_computed(layer, needed)))
            if values and _are_plain(grad, *values):
                try:
                    return None, *_layer_backward_on_torch(
                        layer.name, layer.activation, grad, needed, *values
                    )
                except RuntimeError:
                    check_untransformed(layer.name, [grad])
                    raise
        ctx.call = layer, _computed(layer, needed), False
        return None, *_gradients(ctx, (grad,), needed, values)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, less the Python that prepares for `torch.func`, which never comes here.

    Its node then calls `backward` without first looking for a `vjp`, too.
    """
    vars(function)["_backward_cls"].apply = function.backward
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


_apply_eager, _apply_native = direct_apply(_Eager), direct_apply(_Native)


def _register(kind: type[Layer]) -> None:
    def setup_context(ctx: Any, inputs: Values, output: Values) -> None:
        layer, values, wanted, _ = _operators.unpacked(kind, *inputs)
        ctx.is_tensor = [isinstance(value, torch.Tensor) for value in values]
        ctx.has_numbers = bool(inputs[1])
        ctx.mark_non_differentiable(*output[layer.result_count :])
        needed = _computed(layer, [getattr(value, "requires_grad", False) for value in values])
        # An exported graph saves only for the gradients that were needed when it was traced.
        if any(need > want for need, want in zip(needed, wanted, strict=True)):
            _save(ctx, layer, needed, values, None)
        else:
            _save(ctx, layer, wanted, values, output)

    def backward(ctx: Any, grads: Values) -> tuple[Any, ...]:
        tensors_needed = iter(ctx.needs_input_grad[0])
        needed = [is_tensor and next(tensors_needed) for is_tensor in ctx.is_tensor]
        gradients = _gradients(ctx, grads[: ctx.call[0].result_count], needed)
        of_tensors = [gradients[i] for i, is_tensor in enumerate(ctx.is_tensor) if is_tensor]
        # PyTorch takes an empty list of numbers for one of tensors, and wants its like back.
        return of_tensors, None if ctx.has_numbers else [], None, None

    _operators.register(kind).register_autograd(backward, setup_context=setup_context)


for _kind in LAYERS:
    _register(_kind)
