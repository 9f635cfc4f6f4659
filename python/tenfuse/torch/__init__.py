"""tenfuse's fused layers on `torch.Tensor`, under PyTorch's autograd.

They follow `autocast` and `no_grad`, work in `torch.compile` and in CUDA graphs, run on the current
stream, and take their memory from PyTorch's allocator.
"""

from tenfuse import Epilogue, set_allow_int8_activations, set_batch_invariant
from tenfuse.torch import _spellings
from tenfuse.torch._attention import fused_attention, scaled_dot_product_attention
from tenfuse.torch._block_mask import BlockMask, create_block_mask
from tenfuse.torch._bridge import run
from tenfuse.torch._experts import grouped_linear, moe
from tenfuse.torch._functional import (
    fused_map,
    fused_matmul,
    gated_mlp,
    linear,
    mlp,
    rotary_embedding,
    softmax,
)
from tenfuse.torch._fusing import explain, fuse_modules, unfuse_modules
from tenfuse.torch._loss import linear_cross_entropy
from tenfuse.torch._modules import Linear
from tenfuse.torch._quantized import QuantizedTensor, quantize

__all__ = [
    "BlockMask",
    "Epilogue",
    "Linear",
    "QuantizedTensor",
    "create_block_mask",
    "explain",
    "fuse_modules",
    "fused_attention",
    "fused_map",
    "fused_matmul",
    "gated_mlp",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "mlp",
    "moe",
    "quantize",
    "rotary_embedding",
    "run",
    "scaled_dot_product_attention",
    "set_allow_int8_activations",
    "set_batch_invariant",
    "softmax",
    "unfuse_modules",
]

_spellings.register()
