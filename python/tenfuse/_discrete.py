"""Rounding, floored division, the tests and bits of floats, and bitwise and logical functions.

Like those of `_elementwise`, they take tensors or the values of a fused function.
"""

from tenfuse._elementwise import T, binary, checked_operand, composite, unary

__all__ = [
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "copysign",
    "floor",
    "floor_divide",
    "isfinite",
    "isinf",
    "isnan",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "nextafter",
    "remainder",
    "round",
    "signbit",
    "trunc",
]


def floor(x: T) -> T:
    """The largest whole number that is not above x, in the dtype of x."""
    return unary("floor", x)


def ceil(x: T) -> T:
    """The smallest whole number that is not below x, in the dtype of x."""
    return unary("ceil", x)


def round(x: T) -> T:
    """The nearest whole number, in the dtype of x; a tie goes to the even one."""
    return unary("round", x)


def trunc(x: T) -> T:
    """x rounded towards zero, in the dtype of x."""
    return unary("trunc", x)


def floor_divide(a: T | float, b: T | float) -> T:
    """a / b, rounded down. An integer divided by 0 gives 0."""
    return binary("floor_divide", a, b)


def remainder(a: T | float, b: T | float) -> T:
    """What `floor_divide` leaves over, with the sign of b. For integers it is 0 if b is."""
    return binary("remainder", a, b)


def isnan(x: T) -> T:
    """Whether x is NaN, as bool."""
    return unary("isnan", x)


def isinf(x: T) -> T:
    """Whether x is an infinity, as bool."""
    return composite("isinf", x)


def isfinite(x: T) -> T:
    """Whether x is neither infinite nor NaN, as bool."""
    return unary("isfinite", x)


def signbit(x: T) -> T:
    """Whether the sign bit of x is set, as bool; it is for -0."""
    return composite("signbit", x)


def copysign(a: T | float, b: T | float) -> T:
    """The size of a, with the sign bit of b."""
    return binary("copysign", a, b)


def nextafter(a: T | float, b: T | float) -> T:
    """The number of the result's dtype that follows a in the direction of b."""
    return binary("nextafter", a, b)


def bitwise_invert(x: T) -> T:
    """Each bit of an integer flipped, or the negation of a bool."""
    return unary("bitwise_invert", x)


def bitwise_and(a: T | float, b: T | float) -> T:
    """a & b, for integers and bools."""
    return binary("bitwise_and", a, b)


def bitwise_or(a: T | float, b: T | float) -> T:
    """a | b, for integers and bools."""
    return binary("bitwise_or", a, b)


def bitwise_xor(a: T | float, b: T | float) -> T:
    """a ^ b, for integers and bools."""
    return binary("bitwise_xor", a, b)


def bitwise_left_shift(a: T | float, b: T | float) -> T:
    """a << b, for integers. A negative or too large b shifts every bit out."""
    return binary("bitwise_left_shift", a, b)


def bitwise_right_shift(a: T | float, b: T | float) -> T:
    """a >> b, for integers, keeping the sign. A negative or too large b shifts every bit out."""
    return binary("bitwise_right_shift", a, b)


def logical_not(x: T) -> T:
    """Whether x is 0, as bool."""
    return binary("equal", checked_operand("logical_not", x), False)


def logical_and(a: T | float, b: T | float) -> T:
    """Whether neither is 0, as bool."""
    return composite("logical_and", a, b)


def logical_or(a: T | float, b: T | float) -> T:
    """Whether at least one is not 0, as bool."""
    return composite("logical_or", a, b)


def logical_xor(a: T | float, b: T | float) -> T:
    """Whether exactly one is not 0, as bool."""
    return composite("logical_xor", a, b)
