"""Aliases for annotations. Only type checkers import this, since it imports NumPy."""

import os
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tenfuse._core import Tensor

TensorLike: TypeAlias = Tensor | npt.NDArray[Any]
Operand: TypeAlias = TensorLike | float | np.number[Any] | np.bool_
DTypeLike: TypeAlias = str | type | np.dtype[Any]
Path: TypeAlias = str | bytes | os.PathLike[str]
