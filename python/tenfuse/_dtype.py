"""The dtypes."""

import builtins
import enum
import sys

from tenfuse._errors import DTypeMismatch

__all__ = [
    "DType",
    "bfloat16",
    "bool",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "int8",
    "int32",
    "int64",
    "uint8",
]


class DType(str, enum.Enum):
    """The type of a tensor's elements. Each equals its name: `tn.float32 == "float32"`."""

    float64 = "float64"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float8_e4m3fn = "float8_e4m3fn"
    float8_e5m2 = "float8_e5m2"
    int64 = "int64"
    int32 = "int32"
    int8 = "int8"
    uint8 = "uint8"
    bool = "bool"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return f"tenfuse.{self}"


float64 = DType.float64
float32 = DType.float32
float16 = DType.float16
bfloat16 = DType.bfloat16
float8_e4m3fn = DType.float8_e4m3fn
float8_e5m2 = DType.float8_e5m2
int64 = DType.int64
int32 = DType.int32
int8 = DType.int8
uint8 = DType.uint8
bool = DType.bool

NAMES = tuple(dtype.value for dtype in DType)


def _foreign_name(dtype: object) -> str | None:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if dtype is float or dtype is int or dtype is builtins.bool:
        return {"float": "float64", "int": "int64", "bool": "bool"}[dtype.__name__]
    if numpy := sys.modules.get("numpy"):
        is_scalar_type = isinstance(dtype, type) and issubclass(dtype, numpy.generic)
        if is_scalar_type or isinstance(dtype, numpy.dtype):
            return str(numpy.dtype(dtype).name)
    return None


def dtype_name(op: str, dtype: object) -> str:
    """The name of a dtype of tenfuse, NumPy, PyTorch or Python, if tenfuse has it."""
    if isinstance(dtype, DType):
        return dtype.value
    name = dtype if isinstance(dtype, str) else _foreign_name(dtype)
    if name not in NAMES:
        raise DTypeMismatch(f"{op}: there is no dtype {name or dtype!r}; use {', '.join(NAMES)}")
    return name
