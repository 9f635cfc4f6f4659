"""Layers, with PyTorch's names, defaults and state-dict keys."""

from tenfuse.nn._activations import *
from tenfuse.nn._attention import *
from tenfuse.nn._batch_norm import *
from tenfuse.nn._clip_grad import *
from tenfuse.nn._containers import *
from tenfuse.nn._convolution import *
from tenfuse.nn._group_norm import *
from tenfuse.nn._initial import *
from tenfuse.nn._linear import *
from tenfuse.nn._lora import *
from tenfuse.nn._losses import *
from tenfuse.nn._module import *
from tenfuse.nn._parameter import *
from tenfuse.nn._pooling import *
from tenfuse.nn._stateless import *
from tenfuse.nn._transformer import *
