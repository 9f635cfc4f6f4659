"""Tensors whose GEMM and any epilogue run as one kernel, forward and backward.

    import tenfuse as tn

    y = tn.fused_matmul(x, w, lambda acc, bias: tn.relu(acc + bias) ** 2, bias)

`tenfuse.torch` has the fused layers for PyTorch's tensors.
"""

from tenfuse import _core, _libraries, _workers
from tenfuse import distributed as distributed
from tenfuse import gguf as gguf
from tenfuse import nn as nn
from tenfuse import optim as optim
from tenfuse import scalar_op as scalar_op
from tenfuse._array_api import *
from tenfuse._attention import *
from tenfuse._autograd import *
from tenfuse._core import *
from tenfuse._device import *
from tenfuse._discrete import *
from tenfuse._dtype import *
from tenfuse._dtype_info import *
from tenfuse._elementary import *
from tenfuse._elementwise import *
from tenfuse._errors import *
from tenfuse._expr import *
from tenfuse._files import *
from tenfuse._function import *
from tenfuse._fused import *
from tenfuse._interchange import *
from tenfuse._loss import *
from tenfuse._plans import *
from tenfuse._quantized import *
from tenfuse._reductions import *
from tenfuse._runtime import *
from tenfuse._sampling import *
from tenfuse._sets import *
from tenfuse._sorting import *

__version__ = _core.version()

for _directory in _libraries.directories():
    _core.add_library_directory(_directory)
_workers.seed_workers()
