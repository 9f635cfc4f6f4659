"""Operators on one element at a time."""

import functools
import inspect
import math

import tenfuse as tn
from onnx_adapter.node import OPERATORS, Inexpressible, along, dtype_of, operator, wide

SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor
Greater IsNaN Less Log Log1p Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh
Where"""
OPERATORS.update({name: getattr(tn, name.lower()) for name in SAME_NAME.split()})
OPERATORS.update(
    And=tn.logical_and,
    BitwiseAnd=tn.bitwise_and,
    BitwiseNot=tn.bitwise_invert,
    BitwiseOr=tn.bitwise_or,
    BitwiseXor=tn.bitwise_xor,
    Clip=tn.clip,
    GreaterOrEqual=tn.greater_equal,
    Identity=tn.positive,
    LessOrEqual=tn.less_equal,
    Mul=tn.multiply,
    Neg=tn.negative,
    Not=tn.logical_not,
    Or=tn.logical_or,
    PRelu=tn.leaky_relu,
    Sub=tn.subtract,
    Xor=tn.logical_xor,
    Max=lambda *all: functools.reduce(tn.maximum, all),
    Min=lambda *all: functools.reduce(tn.minimum, all),
    Sum=lambda *all: functools.reduce(tn.add, all),
    Mean=lambda *all: functools.reduce(tn.add, all) / len(all),
    Pow=lambda a, b: tn.pow(a, b).astype(a.dtype),
    BitShift=lambda a, b, *, direction: a << b if direction == "LEFT" else a >> b,
    Elu=lambda x, *, alpha: tn.elu(x, alpha),
    LeakyRelu=lambda x, *, alpha: tn.leaky_relu(x, alpha),
)


def fused(name, formula):
    """An operator of one kernel."""
    function = functools.wraps(formula)(
        lambda *inputs, **given: tn.fused_map(lambda *each: formula(*each, **given), *inputs)
    )
    function.__signature__ = inspect.signature(formula)
    OPERATORS[name] = function


def gelu(x, *, approximate):
    return tn.gelu(x) if approximate == "none" else tn.gelu_tanh(x)


def infinite(x, *, detect_negative, detect_positive):
    return tn.isinf(x) & tn.where(x < 0, bool(detect_negative), bool(detect_positive))


fused("Binarizer", lambda x, *, threshold: (x > threshold).astype("float32"))
fused("Celu", lambda x, *, alpha: alpha * tn.elu(x / alpha))
fused("GeGLU", lambda a, b, *, approximate: gelu(a, approximate=approximate) * b)
fused("Gelu", gelu)
fused("HardSigmoid", lambda x, *, alpha, beta: tn.clip(alpha * x + beta, 0, 1))
fused("HardSwish", lambda x: x * tn.clip(x / 6 + 0.5, 0, 1))
fused("IsInf", infinite)
fused("Mish", lambda x: x * tn.tanh(tn.softplus(x)))
fused("Selu", lambda x, *, alpha, gamma: gamma * tn.elu(x, alpha))
fused("Shrink", lambda x, *, bias, lambd: tn.where(abs(x) > lambd, x - bias * tn.sign(x), 0))
fused("Softsign", lambda x: x / (1 + abs(x)))
fused("SwiGLU", lambda a, b, *, alpha: a * tn.sigmoid(alpha * a) * b)
fused("Swish", lambda x, *, alpha: x * tn.sigmoid(alpha * x))
fused("ThresholdedRelu", lambda x, *, alpha: tn.where(x > alpha, x, 0))


@operator
def Mod(a, b, *, fmod):
    return a % tn.where((a < 0) == (b < 0), b, -b) if fmod else a % b


@operator
def Div(a, b):
    return a / b if tn.is_floating(a.dtype) else (a - Mod(a, b, fmod=True)) // b


def converted(x, dtype, saturate):
    if (dtype, x.device.type) == ("float64", "webgpu"):
        raise Inexpressible("WebGPU has no float64")
    if dtype == "float8_e5m2" and saturate:
        x = tn.clip(wide(x), -57344, 57344)
    if dtype == "float8_e4m3fn" and not saturate:
        x = tn.where(abs(wide(x)) > 464, math.nan, x)
    return x.astype(dtype)


@operator
def Cast(x, *, to, saturate):
    return converted(x, dtype_of(to), saturate)


@operator
def CastLike(x, like, *, saturate):
    return converted(x, like.dtype, saturate)


def spread(values, x, axis, block_size):
    """A scale or a zero point, shaped to broadcast to `x`."""
    if block_size:
        return tn.slice(tn.repeat(values, block_size, axis=axis), axis, 0, x.shape[axis])
    return along(values, axis, x.ndim) if values.size > 1 else values.reshape([])


def quantized(x, zero, dtype):
    if tn.is_floating(dtype):
        return converted(x + wide(zero), dtype, saturate=True)
    low = -128 if dtype == "int8" else 0
    return tn.clip(tn.round(x) + zero, low, low + 255).astype(dtype)


@operator
def QuantizeLinear(x, scale, zero=None, *, axis, block_size, output_dtype):
    if zero is None:
        zero = tn.zeros_like(scale, dtype=dtype_of(output_dtype) if output_dtype else "uint8")
    scale, zero = (spread(each, x, axis, block_size) for each in (scale, zero))
    return quantized(x / scale, zero, zero.dtype)


@operator
def DequantizeLinear(x, scale, zero=None, *, axis, block_size):
    centred = wide(x) if zero is None else wide(x) - wide(spread(zero, x, axis, block_size))
    return (centred * wide(spread(scale, x, axis, block_size))).astype(scale.dtype)


@operator
def DynamicQuantizeLinear(x):
    low, high = tn.minimum(tn.min(x), 0), tn.maximum(tn.max(x), 0)
    scale = tn.where(high == low, 1, (high - low) / 255)
    zero = quantized(-low / scale, 0, "uint8")
    return quantized(x / scale, zero, "uint8"), scale, zero


def cosine_window(size, periodic, *coefficients):
    count = size.item()
    angle = tn.arange(count, device=size.device) * (2 * math.pi / (count - 1 + periodic))
    return sum(each * tn.cos(k * angle) for k, each in enumerate(coefficients))


@operator
def BlackmanWindow(size, *, periodic):
    return cosine_window(size, periodic, 0.42, -0.5, 0.08)


@operator
def HammingWindow(size, *, periodic, alpha, beta):
    return cosine_window(
        size, periodic, *((25 / 46, -21 / 46) if alpha is None else (alpha, -beta))
    )


@operator
def HannWindow(size, *, periodic):
    return cosine_window(size, periodic, 0.5, -0.5)


def optimizer_step(step, tensors, kinds):
    """`tensors` lists all parameters, then all gradients, and so on; the results do likewise."""
    count = len(tensors) // kinds
    results = [tn.fused_map(step, *tensors[first::count]) for first in range(count)]
    return [each for kind in zip(*results, strict=True) for each in kind]


@operator
def Adagrad(rate, time, *tensors, decay_factor, epsilon, norm_coefficient):
    rate = rate.item() / (1 + time.item() * decay_factor)

    def step(x, grad, squares):
        grad = grad + norm_coefficient * x
        squares = squares + grad * grad
        return x - rate * grad / (tn.sqrt(squares) + epsilon), squares

    return optimizer_step(step, tensors, 3)


@operator
def Adam(rate, time, *tensors, alpha, beta, epsilon, norm_coefficient, norm_coefficient_post):
    rate, time = rate.item(), time.item()
    rate *= math.sqrt(1 - beta**time) / (1 - alpha**time) if time else 1

    def step(x, grad, mean, squares):
        grad = grad + norm_coefficient * x
        mean, squares = alpha * mean + (1 - alpha) * grad, beta * squares + (1 - beta) * grad * grad
        x = x - rate * mean / (tn.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return optimizer_step(step, tensors, 4)


@operator
def Momentum(rate, time, *tensors, alpha, beta, mode, norm_coefficient):
    def step(x, grad, velocity):
        grad = grad + norm_coefficient * x
        velocity = alpha * velocity + (beta if time.item() else 1) * grad
        direction = grad + alpha * velocity if mode == "nesterov" else velocity
        return x - rate.item() * direction, velocity

    return optimizer_step(step, tensors, 3)
