"""Logits that are computed on first use, so that a cross-entropy can do without them.

They are a tensor with no memory and an ordinary place on PyTorch's tape. What programs do between
a head and its loss (a cast, a reshape, a shift, a soft cap) is noted and put off; any other op
computes them. So no model's `forward` has to be understood.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

import tenfuse as tn
from tenfuse.torch._guards import DTYPES, is_ordinary, is_watched, recording_state
from tenfuse.torch._loss import linear_cross_entropy

aten = torch.ops.aten

_WAY_OUT = "fuse_modules(model, loss=False), or give torch.compile options={'loss': False}"
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_VIEWS = (*_RESHAPES, aten.slice.Tensor, aten.alias.default, aten.detach.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_ELEMENTWISE: dict[Any, Any] = {
    aten.mul.Tensor: lambda z, factor: z * factor,
    aten.div.Tensor: lambda z, divisor: z / divisor,
    aten.tanh.default: tn.tanh,
}
# These reach for the memory past the dispatcher, or set a value aside for later.
_READERS = frozenset(
    (
        *("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__"),
        *("__cuda_array_interface__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__"),
        *("detach", "cpu", "data"),
    )
)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CROSS_ENTROPY = F.cross_entropy
_SIGNATURE = inspect.signature(_CROSS_ENTROPY)


def _checksums(weight: Tensor) -> Tensor:
    """A version would miss a write through `.data`, by a fused optimizer, or by FSDP.

    A row's sum wraps round, and may outlast a scaling or a shuffle, so a few columns are kept too.
    """
    bits = weight.view(_INTEGERS[weight.itemsize])
    return torch.cat((bits.sum(1, keepdim=True, dtype=bits.dtype), bits[:, ::127]), 1)


class Head:
    """One call of a model's last projection."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        device = x.device.type
        self.autocasts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(device) if self.autocasts else x.dtype
        self.device, self.state = x.device, recording_state()
        self.inputs: Any = x, weight, bias
        self.values: Any = x.detach(), weight.detach(), bias if bias is None else bias.data.clone()
        self.versions = x._version, weight._version
        self.checksums = _checksums(self.values[1])
        self.steps: list[weakref.ref[_Step]] = []
        self.has_fused_loss = False

    def logits(self) -> Tensor:
        result: Tensor = _Projection.apply(self, *self.inputs)
        return result

    @property
    def is_computed(self) -> bool:
        return self.inputs is None

    def is_unchanged(self) -> bool:
        return bool(self.versions == (self.values[0]._version, self.values[1]._version))

    def compute(self) -> None:
        """Gives every step its value at once, since one may then be changed in place."""
        if self.is_computed:
            return
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            weight = self.values[1]
            if not (
                self.is_unchanged()
                and weight.untyped_storage().nbytes()
                and torch.equal(_checksums(weight), self.checksums)
            ):
                raise RuntimeError(
                    "fuse_modules: the logits are computed on first use, and the head's weight or "
                    "input has since been changed, or freed, as by FSDP's resharding; read them "
                    f"before that, or call {_WAY_OUT}"
                )
            for reference in self.steps:
                if (step := reference()) is None or step.value is not None:
                    continue
                if step.parent is None:
                    operands: Any = [x if x is None else x.to(self.dtype) for x in self.values]
                    step.value = F.linear(*operands)
                else:
                    step.value = step.op(step.parent.value, *step.args, **step.kwargs)
                step.parent = None
        self.inputs = self.values = None


class _Step:
    """An op that has been put off. The first has no parent, and is the projection."""

    def __init__(
        self, head: Head, form: Tensor, parent: Any = None, call: Any = (None, (), {})
    ) -> None:
        self.head, self.form, self.parent = head, form, parent
        self.op, self.args, self.kwargs = call
        # A detached copy, or one that an `autograd.Function` made, has another gradient.
        self.is_plain = parent is None or (
            torch.is_grad_enabled() and self.op is not aten.detach.default
        )
        self.value: Any = None
        head.steps.append(weakref.ref(self))

    def after(self, op: Any, args: Any, kwargs: Any) -> _Step | None:
        """The step for `op(self, *args, **kwargs)`, if that can be put off."""
        form, dtype = self.form, kwargs.get("dtype") or self.form.dtype
        if op in _VIEWS:
            form = op(form, *args, **kwargs)
            is_known = form.ndim >= 2 and form.shape[-1] == self.form.shape[-1]
        else:
            form = torch.empty(form.shape, dtype=dtype, device="meta")
            is_known = op in _ELEMENTWISE and all(type(each) in (int, float) for each in args)
        if op in _COPIES:
            is_known = (
                dtype in DTYPES
                and (kwargs.get("device") or self.head.device) == self.head.device
                and (kwargs.get("layout") or torch.strided) == torch.strided
                and kwargs.get("memory_format")
                in (None, torch.preserve_format, torch.contiguous_format)
                and not kwargs.get("pin_memory")
            )
        return _Step(self.head, form, self, (op, args, kwargs)) if is_known else None

    def chain(self) -> list[_Step]:
        return [] if self.parent is None else [*self.parent.chain(), self]


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        shape = (*x.shape[:-1], weight.shape[0])
        return LazyLogits(_Step(head, torch.empty(shape, dtype=head.dtype, device="meta")))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        return (
            None,
            None if weight is None else grad @ weight.to(grad.dtype),
            None if x is None else rows.T @ x.flatten(0, -2).to(grad.dtype),
            rows.sum(0) if ctx.needs_input_grad[3] else None,
        )


class LazyLogits(Tensor):
    _step: _Step

    def __new__(cls, step: _Step) -> LazyLogits:
        form = step.form
        logits = Tensor._make_wrapper_subclass(
            cls,
            form.shape,
            form.stride(),
            form.storage_offset(),
            dtype=form.dtype,
            device=step.head.device,
        )
        logits._step = step
        return logits

    def __init__(self, step: _Step) -> None:
        pass

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = (
            func.__self__.__name__
            if name == "__get__" and hasattr(func.__self__, "__name__")
            else name
        )
        with torch._C.DisableTorchFunctionSubclass():
            if func is _CROSS_ENTROPY and (loss := _fused_loss(args, kwargs)) is not None:
                return loss
            if args and isinstance(logits := args[0], LazyLogits):
                if name in _READERS:
                    logits._step.head.compute()
                    args = aten.alias.default(logits), *args[1:]
                elif name in ("register_hook", "retain_grad"):
                    _watch_gradient(logits._step.head, name, args[1:])
            return func(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyLogits):
            is_pending = not first._step.head.is_computed
            if is_pending and (step := first._step.after(op, args[1:], kwargs)) is not None:
                return LazyLogits(step)
            if torch.Tag.inplace_view in op.tags:
                _value(first)
                with no_dispatch():
                    op(*args, **kwargs)
        values, options = tree_map_only(LazyLogits, _value, (args, kwargs))
        return op(*values, **options)


def _value(logits: LazyLogits) -> Any:
    logits._step.head.compute()
    return logits._step.value


def _watch_gradient(head: Head, name: str, hooks: Any) -> None:
    if not head.has_fused_loss:
        head.compute()
    # FSDP's hook only waits for backward to begin, and it is on the loss too.
    elif not (hooks and getattr(hooks[0], "__module__", "").startswith("torch.distributed.")):
        raise RuntimeError(
            f"{name}: the loss is fused, so its gradient does not pass through the logits; call "
            f"{_WAY_OUT}"
        )


def _fused_loss(args: Any, kwargs: Any) -> Tensor | None:
    """`cross_entropy(*args, **kwargs)` from the head's inputs, if that is the same."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    logits, target, class_weight = (options.pop(key) for key in ("input", "target", "weight"))
    if not isinstance(logits, LazyLogits) or not logits.requires_grad or is_watched():
        return None
    head, steps = logits._step.head, logits._step.chain()
    if head.is_computed or head.state != recording_state() or not head.is_unchanged():
        return None
    if not (
        all(step.is_plain and _keeps_precision(step) for step in steps)
        and logits.ndim == 2
        and _is_vector(target, logits.shape[0], torch.int64, head.device)
        and (
            class_weight is None
            or _is_vector(class_weight, logits.shape[1], logits.dtype, head.device)
        )
        and (options.pop("size_average"), options.pop("reduce")) == (None, None)
        and options["reduction"] in ("mean", "sum", "none")
    ):
        return None

    x, weight, bias = head.inputs
    for step in steps:
        if step.op in _RESHAPES:
            x = x.reshape(*step.form.shape[:-1], x.shape[-1])
        elif step.op is aten.slice.Tensor and step.form.shape != step.parent.form.shape:
            x = step.op(x, *step.args, **step.kwargs)
    maps = [(_ELEMENTWISE[step.op], step.args) for step in steps if step.op in _ELEMENTWISE]
    if maps:
        options["logit_fn"] = lambda z: functools.reduce(lambda y, f: f[0](y, *f[1]), maps, z)
    device = head.device.type
    is_widened = torch.is_autocast_enabled(device) and logits.dtype != torch.float64
    with torch.autocast(device, head.dtype if head.autocasts else None, enabled=head.autocasts):
        loss = linear_cross_entropy(
            x, weight, target, bias=bias, class_weight=class_weight, **options
        )
    head.has_fused_loss = True
    return loss.to(torch.float32 if is_widened else logits.dtype)


def _keeps_precision(step: _Step) -> bool:
    """The fused loss works in float32 unless its inputs are float64."""
    return step.form.dtype in (step.head.dtype, torch.float32) and (
        step.head.dtype != torch.float64 or step.form.dtype == torch.float64
    )


def _is_vector(x: Any, size: int, dtype: torch.dtype, device: torch.device) -> bool:
    return (
        is_ordinary(x)
        and not x.requires_grad
        and (x.shape, x.dtype, x.device) == ((size,), dtype, device)
    )
