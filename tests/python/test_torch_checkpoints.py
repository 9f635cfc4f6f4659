"""Fused blocks under gradient checkpointing, whose recomputation must follow the forward pass."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tenfuse.torch as tt
from fused_models import pair_of
from processes import run
from reference import assert_close, launches
from tenfuse.torch._backend import compile_graph


class Square(nn.Module):
    """All that it may save has one shape, so PyTorch's own check cannot tell those apart."""

    def __init__(self, function=lambda m, x: m.b(m.a(x).relu())):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.function(self, x)


def sequential():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False))


def flop_counter(model):
    return FlopCounterMode(display=False)


def hook(model):
    return next(model.children()).register_forward_hook(lambda *_: None)


def loss_of(model, x):
    return checkpoint(model, x, use_reentrant=False).square().sum()


def assert_same_gradients(plain, fused):
    for theirs, ours in zip(plain.parameters(), fused.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("make", [Square, sequential])
@pytest.mark.parametrize("watcher", [flop_counter, hook])
def test_a_block_that_ran_its_own_code_is_recomputed_by_it(make, watcher, torch_device):
    models, x = pair_of(make().to(torch_device)), torch.randn(8, 8, device=torch_device)
    for model in models:
        with watcher(model):
            loss = loss_of(model, x)
        assert launches(loss.backward) == 0
    assert_same_gradients(*models)


@pytest.mark.parametrize("make", [Square, sequential])
@pytest.mark.parametrize("watcher", [flop_counter, hook])
def test_a_fused_block_that_can_no_longer_be_fused_raises(make, watcher):
    fused = pair_of(make())[1]
    fused(torch.randn(8, 8))
    loss = loss_of(fused, torch.randn(8, 8))
    with watcher(fused), pytest.raises(RuntimeError, match="cannot be recomputed in the same way"):
        loss.backward()


def test_a_first_trace_in_a_checkpoint_does_not_start_cuda():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA device")
    script = """
import torch, tenfuse.torch as tt
from torch.utils.checkpoint import checkpoint
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0)
tt.fuse_modules(layer)
for _ in range(2):
    checkpoint(layer, torch.randn(3, 2, 8), use_reentrant=False).sum().backward()
print(tt.explain(layer))
"""
    text = run(sys.executable, "-c", script)
    assert "fused: " in text and "left" not in text


def test_so_does_a_checkpoint_in_the_backends_graph():
    model = Square(lambda m, x: checkpoint(lambda x: m.b(m.a(x).relu()), x, use_reentrant=False))
    torch.compiler.reset()
    loss = torch.compile(model, backend=compile_graph)(torch.randn(8, 8)).sum()
    with flop_counter(model), pytest.raises(RuntimeError, match="cannot be recomputed"):
        loss.backward()


def test_calls_of_several_sizes_are_each_recomputed_by_their_own_graph(torch_device):
    block = Square(lambda m, x: F.dropout(m.b(m.a(x.flatten(0, 1)).relu()), 0.1))
    models = pair_of(block.to(torch_device))
    inputs = [torch.randn(*rows, 8, device=torch_device) for rows in [(2, 4), (2, 6), (3, 5)]]
    for model in models:
        torch.manual_seed(0)
        loss = sum(loss_of(model, x) for x in inputs)
        loss.backward(retain_graph=True)
        count = launches(loss.backward)
    assert count > 0
    assert_same_gradients(*models)


@pytest.mark.parametrize(
    ("use_reentrant", "is_fused_first"), [(False, False), (True, True)], ids=["", "reentrant"]
)
def test_transformers_still_checkpoints_its_layers(use_reentrant, is_fused_first):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    plain, tokens = transformers.LlamaForCausalLM(config), torch.randint(64, (2, 9))
    fused = pair_of(plain)[1] if is_fused_first else copy.deepcopy(plain)
    for model in (plain, fused):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    tt.fuse_modules(fused)

    saved = {plain: [], fused: []}
    for model, sizes in saved.items():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.shape[-1:]) or x, lambda x: x
        ):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    # Nothing as wide as the MLP is kept, though each layer is fused whole.
    assert (48,) not in saved[fused] and len(saved[fused]) <= len(saved[plain])
    assert tt.explain(fused).count("gated_mlp with silu and a residual") == 2
    assert_same_gradients(plain, fused)
