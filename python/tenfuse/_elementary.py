"""Powers, logarithms, the trigonometric and hyperbolic functions, and activations built on them.

Like those of `_elementwise`, they take tensors or the values of a fused function.
"""

from tenfuse._elementwise import T, binary, checked_operand, composite, unary

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "conj",
    "cosh",
    "elu",
    "exp2",
    "expm1",
    "hypot",
    "imag",
    "leaky_relu",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "positive",
    "real",
    "reciprocal",
    "rsqrt",
    "sinh",
    "softplus",
    "square",
    "tan",
]


def positive(x: T) -> T:
    """x itself."""
    return checked_operand("positive", x)


def real(x: T) -> T:
    """x itself, since no dtype is complex."""
    return checked_operand("real", x)


def conj(x: T) -> T:
    """x itself, since no dtype is complex."""
    return checked_operand("conj", x)


def imag(x: T) -> T:
    """Zeros, since no dtype is complex."""
    return composite("imag", x)


def square(x: T) -> T:
    """x * x."""
    return binary("pow", checked_operand("square", x), 2)


def reciprocal(x: T) -> T:
    """1 / x; integers give float32."""
    return binary("divide", 1, checked_operand("reciprocal", x))


def rsqrt(x: T) -> T:
    """1 / sqrt(x)."""
    return composite("rsqrt", x)


def hypot(a: T | float, b: T | float) -> T:
    """sqrt(a * a + b * b), without overflow or underflow on the way."""
    return binary("hypot", a, b)


def exp2(x: T) -> T:
    """2 to the power of x, exact for whole numbers."""
    return unary("exp2", x)


def expm1(x: T) -> T:
    """exp(x) - 1, accurate near 0."""
    return unary("expm1", x)


def log1p(x: T) -> T:
    """log(1 + x), accurate near 0."""
    return unary("log1p", x)


def log2(x: T) -> T:
    """The logarithm to base 2."""
    return unary("log2", x)


def log10(x: T) -> T:
    """The logarithm to base 10."""
    return unary("log10", x)


def logaddexp(a: T | float, b: T | float) -> T:
    """log(exp(a) + exp(b)), without overflow on the way."""
    return binary("logaddexp", a, b)


def tan(x: T) -> T:
    """The tangent of x radians."""
    return composite("tan", x)


def asin(x: T) -> T:
    """The inverse sine, in [-pi/2, pi/2]."""
    return unary("asin", x)


def acos(x: T) -> T:
    """The inverse cosine, in [0, pi]."""
    return unary("acos", x)


def atan(x: T) -> T:
    """The inverse tangent, in [-pi/2, pi/2]."""
    return unary("atan", x)


def atan2(a: T | float, b: T | float) -> T:
    """The angle of the point (x, y) = (b, a), in [-pi, pi]."""
    return binary("atan2", a, b)


def sinh(x: T) -> T:
    """The hyperbolic sine."""
    return unary("sinh", x)


def cosh(x: T) -> T:
    """The hyperbolic cosine."""
    return unary("cosh", x)


def asinh(x: T) -> T:
    """The inverse hyperbolic sine."""
    return unary("asinh", x)


def acosh(x: T) -> T:
    """The inverse hyperbolic cosine."""
    return unary("acosh", x)


def atanh(x: T) -> T:
    """The inverse hyperbolic tangent."""
    return unary("atanh", x)


def softplus(x: T, beta: T | float = 1.0, threshold: T | float = 20.0) -> T:
    """log(1 + exp(beta * x)) / beta, and x where beta * x is above `threshold`."""
    return composite("softplus", x, beta, threshold)


def leaky_relu(x: T, negative_slope: T | float = 0.01) -> T:
    """x where it is positive, and `negative_slope * x` elsewhere."""
    return composite("leaky_relu", x, negative_slope)


def elu(x: T, alpha: T | float = 1.0) -> T:
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return composite("elu", x, alpha)
