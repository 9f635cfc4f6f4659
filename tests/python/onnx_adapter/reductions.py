"""Operators along axes: reductions, scans, softmax, normalisations and losses."""

import itertools
import math

import tenfuse as tn
from onnx_adapter.node import OPERATORS, along, operator, wide
from onnx_adapter.shapes import padded

OPERATORS.update(
    Softmax=lambda x, *, axis: tn.softmax(x, axis),
    GlobalAveragePool=lambda x: tn.mean(x, spatial(x), keepdims=True),
    GlobalMaxPool=lambda x: tn.max(x, spatial(x), keepdims=True),
    GlobalLpPool=lambda x, *, p: p_norm(x, p, spatial(x)),
)


def spatial(x):
    return tuple(range(2, x.ndim))


def p_norm(x, p, axes):
    return (tn.sum(abs(wide(x)) ** p, axes, keepdims=True) ** (1 / p)).astype(x.dtype)


def reduction(name, function):
    def reduce(x, axes=None, *, keepdims, noop_with_empty_axes):
        axes = () if axes is None else tuple(axes.tolist())
        axes = axes if axes or noop_with_empty_axes else None
        return function(wide(x), axis=axes, keepdims=bool(keepdims)).astype(x.dtype)

    OPERATORS[name] = reduce


def extreme(function, identity):
    """ONNX gives an empty axis the identity, where tenfuse raises."""

    def reduce(x, **where):
        if x.size > 0:
            return function(x, **where)
        return tn.full_like(
            tn.sum(x, **where), identity if tn.is_floating(x.dtype) else identity > 0
        )

    return reduce


largest = extreme(tn.max, -math.inf)


def log_sum_exp(x, axis, keepdims):
    top = largest(x, axis=axis, keepdims=True)
    top = tn.where(tn.isfinite(top), top, 0)
    total = tn.sum(tn.exp(x - top), axis, keepdims=keepdims)
    return tn.log(total) + top.reshape(total.shape)


reduction("ReduceL1", lambda x, **where: tn.sum(abs(x), **where))
reduction("ReduceL2", lambda x, **where: tn.sqrt(tn.sum(x * x, **where)))
reduction("ReduceLogSum", lambda x, **where: tn.log(tn.sum(x, **where)))
reduction("ReduceLogSumExp", log_sum_exp)
reduction("ReduceMax", largest)
reduction("ReduceMean", tn.mean)
reduction("ReduceMin", extreme(tn.min, math.inf))
reduction("ReduceProd", tn.prod)
reduction("ReduceSum", tn.sum)
reduction("ReduceSumSquare", lambda x, **where: tn.sum(x * x, **where))


def search(function):
    def find(x, *, axis, keepdims, select_last_index):
        x = tn.flip(x, axis=axis) if select_last_index else x
        index = function(x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - index if select_last_index else index

    return find


OPERATORS.update(ArgMax=search(tn.argmax), ArgMin=search(tn.argmin))


@operator
def Hardmax(x, *, axis):
    places = along(tn.arange(x.shape[axis], device=x.device), axis, x.ndim)
    return (places == tn.argmax(x, axis=axis, keepdims=True)).astype(x.dtype)


@operator
def LogSoftmax(x, *, axis):
    """ONNX wants relative accuracy for a result near 0, where `log_softmax` has only absolute."""
    y, is_top = tn.log_softmax(wide(x), axis), Hardmax(x, axis=axis) == 1
    rest = tn.sum(tn.where(is_top, 0, tn.exp(y)), axis, keepdims=True)
    return tn.where(is_top & (rest < 1e-3), tn.log1p(-rest), y).astype(x.dtype)


def scan(function):
    def accumulate(x, axis, *, exclusive, reverse):
        axis = axis.item()
        flip = (lambda y: tn.flip(y, axis=axis)) if reverse else tn.positive
        y = function(flip(x), axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
        return flip(tn.slice(y, axis, 0, x.shape[axis]))

    return accumulate


OPERATORS.update(CumSum=scan(tn.cumulative_sum), CumProd=scan(tn.cumulative_prod))


@operator
def LogCumSumExp(x, *, axis):
    if x.size == 0:
        return x
    prefixes = itertools.accumulate(tn.unstack(wide(x), axis=axis), tn.logaddexp)
    return tn.stack(list(prefixes), axis=axis).astype(x.dtype)


@operator
def LpNormalization(x, *, axis, p):
    norm = p_norm(x, p, axis)
    return tn.where(norm == 0, 0, x / norm)


@operator
def MeanVarianceNormalization(x, *, axes, epsilon):
    where = {"axis": tuple(axes) or None, "keepdims": True}
    y = wide(x)
    return ((y - tn.mean(y, **where)) / (tn.std(y, **where) + epsilon)).astype(x.dtype)


@operator
def LayerNormalization(x, weight, bias, *, axis, epsilon):
    where = {"axis": tuple(range(axis % x.ndim, x.ndim)), "keepdims": True}
    y = tn.layer_norm(x, x.shape[axis:], weight, bias, epsilon)
    return y, tn.mean(x, **where), tn.rsqrt(tn.var(x, **where) + epsilon)


@operator
def RMSNormalization(x, weight, *, axis, epsilon):
    return tn.rms_norm(x, x.shape[axis:], weight, epsilon)


@operator
def GroupNormalization(x, weight, bias, *, epsilon, num_groups):
    groups = x.reshape([x.shape[0], num_groups, -1])
    y = tn.layer_norm(groups, groups.shape[2:], eps=epsilon).reshape(x.shape)
    return y * along(weight, 1, x.ndim) + along(bias, 1, x.ndim)


@operator
def InstanceNormalization(x, weight, bias, *, epsilon):
    return GroupNormalization(x, weight, bias, epsilon=epsilon, num_groups=x.shape[1])


@operator
def BatchNormalization(x, weight, bias, mean, variance, *, epsilon, momentum, training_mode):
    # tenfuse's running variance is the unbiased one, as PyTorch's is, and ONNX's is not.
    biased = momentum * variance + (1 - momentum) * tn.var(x, axis=(0, *spatial(x)))
    y = tn.batch_norm(x, mean, variance, weight, bias, bool(training_mode), 1 - momentum, epsilon)
    return y, mean, biased


@operator
def LRN(x, *, alpha, beta, bias, size):
    squares = padded(tn.square(wide(x)), {1: ((size - 1) // 2, size // 2)})
    total = sum(squares[:, first : first + x.shape[1]] for first in range(size))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)


@operator
def NegativeLogLikelihoodLoss(x, target, weight=None, *, ignore_index, reduction):
    counts = target != (x.shape[1] if ignore_index is None else ignore_index)
    classes = target * counts
    weights = counts if weight is None else counts * weight[classes]
    losses = -tn.take_along_axis(x, classes[:, None], axis=1)[:, 0] * weights
    if reduction == "none":
        return losses
    return tn.sum(losses) / tn.sum(weights) if reduction == "mean" else tn.sum(losses)


@operator
def SoftmaxCrossEntropyLoss(x, target, weight=None, *, ignore_index, reduction):
    ignoring = {} if ignore_index is None else {"ignore_index": ignore_index}
    loss = tn.cross_entropy(x, target, weight=weight, reduction=reduction, **ignoring)
    logs = LogSoftmax(x, axis=1)
    small = NegativeLogLikelihoodLoss(
        logs, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return tn.where(loss < 1e-3, small, loss), logs
