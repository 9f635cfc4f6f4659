"""The functions of the attn-gym package, unchanged, against FlexAttention."""

import pytest
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

import tenfuse as tn
import tenfuse.torch as tt
from attention_reference import assert_near, attention, operands
from conftest import FULL
from reference import randn

gym = pytest.importorskip("attn_gym")
masks, mods = gym.masks, gym.mods
BATCH, HEADS, LENGTH = 2, 2, 144


def offsets():
    return torch.tensor([0, 40, 41, 130, LENGTH])


def edge_bias():
    graph = torch.rand(BATCH, LENGTH, LENGTH) < 0.02
    paths = mods.shortest_path_edge_types(graph, torch.randint(4, graph.shape), 3)
    return mods.generate_graphormer_edge_bias(randn([HEADS, 3, 4]), *paths)


def latent(width):
    rotated = randn([BATCH, HEADS, LENGTH, width]), randn([BATCH, 1, LENGTH, width])
    return mods.generate_mla_rope_score_mod(*rotated, HEADS, width**-0.5)


def tree():
    parents = [-1, *(node // 3 for node in range(LENGTH - 1))]
    ancestors = masks.build_tree_ancestor_matrix(parents, torch.get_default_device())
    return masks.generate_jetspec_tree_causal_mask_mod(10, ancestors)


MASKS = {
    "causal_mask": lambda: masks.causal_mask,
    "batchify_mask_mod": lambda: masks.batchify_mask_mod(masks.causal_mask, 50),
    "generate_block_diffusion_mask": lambda f: f(LENGTH // 2, 8),
    "generate_dilated_sliding_window": lambda f: f(20, 3),
    "generate_doc_mask_mod": lambda f: f(masks.generate_sliding_window(20), offsets()),
    "generate_packed_causal_doc_mask_mod": lambda f: f(offsets()),
    "generate_vision_cross_attention_mask_mod": lambda f: f(torch.tensor([[0, 50], [30, 140]]), 72),
    "generate_global_sliding_window": lambda f: f(9, torch.rand(LENGTH) < 0.05),
    "generate_jetspec_training_mask_mod": lambda f: f(10, 16),
    "generate_jetspec_tree_causal_mask_mod": tree,
    "generate_natten": lambda f: f(12, 12, 5, 3),
    "generate_tiled_natten": lambda f: f(12, 12, 5, 3, 4, 4),
    "generate_morton_natten": lambda f: f(16, 16, 5, 3),
    "generate_prefix_lm_mask": lambda f: f(30),
    "generate_shared_prefix_mask_mod": lambda f: f(offsets(), torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": lambda f: f(20),
    "generate_sta_mask_mod_2d": lambda f: f((8, 16), (4, 12), (2, 4), 10),
    "generate_sta_mask_mod_3d": lambda f: f((4, 4, 8), (2, 4, 6), (2, 2, 2), 10),
    "generate_spatial_head_mask_mod": lambda f: f(8, 4, 34, 1, True, 16),
    "generate_temporal_head_mask_mod": lambda f: f(8, 4, 34, 1),
    "generate_vsa_mask_mod": lambda f: f(
        torch.randint(9, (BATCH, HEADS, 9, 4)), 16, torch.randint(1, 17, (9,))
    ),
}
SCORES = {
    "generate_activation_score_mod": lambda f: f(),
    "generate_alibi_bias": lambda f: f(HEADS),
    "generate_graphormer_spatial_bias": lambda f: f(
        randn([HEADS, 6]), torch.randint(6, (BATCH, LENGTH, LENGTH), dtype=torch.int32)
    ),
    "generate_graphormer_edge_bias": edge_bias,
    "generate_mla_rope_score_mod": lambda: latent(64),
    "generate_sandwich_bias": lambda f: f(HEADS, LENGTH, device=torch.get_default_device()),
    "generate_tanh_softcap": lambda f: f(2),
}


def function_of(name):
    """An entry that takes an argument gets the package's function of its name."""
    make = (MASKS | SCORES)[name]
    if make.__code__.co_argcount == 0:
        return make()
    return make(getattr(masks if name in MASKS else mods, name))


def test_every_generator_of_the_package_is_listed():
    names = {name for name in (*vars(masks), *vars(mods)) if name.startswith("generate_")}
    assert names <= {*MASKS, *SCORES}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_it_agrees_with_flex_attention(name, torch_device):
    if torch_device == "cuda" and not FULL:
        pytest.skip("each function compiles kernels: set TENFUSE_TEST_FULL=1")
    dtype, width = ("bfloat16", 64) if torch_device == "cuda" else ("float32", 16)
    with torch.device(torch_device):
        function = function_of(name)
        values = operands(dtype, BATCH, HEADS, HEADS, LENGTH, LENGTH, width)
        seed = randn(values[0].shape, dtype)
    score_mod, mask_mod = (None, function) if name in MASKS else (function, None)
    sizes = BATCH, HEADS, LENGTH, LENGTH, torch_device
    leaves = [x.requires_grad_() for x in values]
    y = tt.fused_attention(*leaves, score_mod, mask_mod and tt.create_block_mask(mask_mod, *sizes))

    # FlexAttention's own evaluation of the functions, in a pass that has gradients on the CPU too.
    wide = [x.detach().double().requires_grad_() for x in values]
    if mask_mod:
        visible = flex.create_mask(mask_mod, *sizes)
        expected = attention(*wide, None, lambda *_: visible)[0]
    else:
        mapped = flex._vmap_for_bhqkv(score_mod, prefix=(0,))
        indices = [torch.arange(size, device=torch_device) for size in sizes[:4]]

        def changed(scores, *_):
            with TransformGetItemToIndex():
                return mapped(scores, *indices)

        expected = attention(*wide, changed)[0]
    found = [y, *torch.autograd.grad(y, leaves, seed)]
    wanted = [expected, *torch.autograd.grad(expected, wide, seed.double())]
    for actual, reference in zip(found, wanted, strict=True):
        assert_near(actual.detach(), reference.detach(), dtype, 2)
    if FULL:
        torch.compiler.reset()
        blocks = mask_mod and flex.create_block_mask(mask_mod, *sizes)
        theirs = flex.flex_attention(*[x.detach().float() for x in values], score_mod, blocks)
        assert_near(y.detach(), theirs, dtype, 2)


def test_a_backward_of_the_functions_own_is_never_ignored():
    values = operands("float32", 1, 1, 1, 9, 9, 8)
    exact, approximate = (mods.generate_tanh_softcap(2, approx) for approx in (False, True))
    with pytest.raises(tn.TraceError, match="Function"):
        tt.fused_attention(*values, approximate)
    with torch.no_grad():
        assert torch.equal(*(tt.fused_attention(*values, each) for each in (exact, approximate)))
