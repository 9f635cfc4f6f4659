"""Aliases for annotations. Only type checkers import this, since it imports NumPy."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tenfuse._core import Tensor
from tenfuse._fused import Epilogue
from tenfuse._quantized import QuantizedTensor

NumpyArray: TypeAlias = npt.NDArray[Any]
TensorLike: TypeAlias = Tensor | NumpyArray | QuantizedTensor
Operand: TypeAlias = TensorLike | float | np.number[Any] | np.bool_
Activation: TypeAlias = str | Callable[[Any], Any] | Epilogue
PerAxis: TypeAlias = int | Sequence[int]
WindowPadding: TypeAlias = int | str | Sequence[PerAxis]
DTypeLike: TypeAlias = str | type | np.dtype[Any]
Path: TypeAlias = str | bytes | os.PathLike[str]
