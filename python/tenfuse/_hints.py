"""Aliases for annotations. Only type checkers import this, since it imports NumPy."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tenfuse._core import Tensor

NumpyArray: TypeAlias = npt.NDArray[Any]
TensorLike: TypeAlias = Tensor | NumpyArray
Operand: TypeAlias = TensorLike | float | np.number[Any] | np.bool_
PerAxis: TypeAlias = int | Sequence[int]
WindowPadding: TypeAlias = int | str | Sequence[PerAxis]
DTypeLike: TypeAlias = str | type | np.dtype[Any]
Path: TypeAlias = str | bytes | os.PathLike[str]
