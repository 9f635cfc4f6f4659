"""An optimizer's step and gradient clipping, which run over all parameters together."""

import math

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches, randn

# More than one GPU kernel takes; sizes about the edges of a pack, of a block and of a summed run.
SIZES = [(), (0,), (1,), (3,), (4096,), (4099,), (2, 16384), (16389,), *[(5, 8)] * 40]


def parameters(device, dtype="float32", sizes=SIZES):
    """Ours and PyTorch's, with gradients. One is misaligned, and one transposed."""
    theirs = [randn(size, dtype) for size in [*sizes, (70,), (3, 4)]]
    ours = [tn.from_dlpack(x.clone(), device=device) for x in theirs]
    ours[-2], theirs[-2] = ours[-2][1:].detach(), theirs[-2][1:]
    ours[-1], theirs[-1] = ours[-1].mT.detach(), theirs[-1].mT
    theirs = [x.double().requires_grad_() for x in theirs]
    for mine, other in zip(ours, theirs, strict=True):
        grad = randn(other.shape, dtype)
        mine.requires_grad_().grad = tn.from_dlpack(grad, device=device)
        other.grad = grad.double()
    return ours, theirs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_clipping_and_a_step(dtype, device):
    ours, theirs = parameters(device, dtype)
    assert_close(tn.nn.clip_grad_norm_(ours, 100.0), torch.nn.utils.clip_grad_norm_(theirs, 100.0))
    tn.nn.clip_grad_value_(ours, 0.5)
    torch.nn.utils.clip_grad_value_(theirs, 0.5)
    for library, own in ((tn, ours), (torch, theirs)):
        groups = [{"params": own[::2], "lr": 0.5}, {"params": own[1::2], "betas": (0.5, 0.6)}]
        optimizer = library.optim.AdamW(groups, lr=0.2, eps=0.1)
        optimizer.step()
        optimizer.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine.grad, other.grad)
        assert_close(mine, other)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_infinity_norm_finds_the_largest_wherever_it_is(dtype, device):
    ours, _ = parameters(device, dtype)
    gradients = [x.grad for x in ours]
    for size, (index, place) in enumerate([(0, ()), (5, -1), (6, (1, 77)), (7, -1), (-1, (2, 2))]):
        gradients[index][place] = -10 - size
        assert tn.nn.get_total_norm(gradients, math.inf).item() == 10 + size
    gradients[7][5000] = math.nan
    assert math.isnan(tn.nn.get_total_norm(gradients, math.inf).item())


@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_launches_do_not_grow_with_the_parameters(device, norm_type):
    def count(copies):
        ours, _ = parameters(device, sizes=[(5, 8)] * copies)
        optimizer = tn.optim.AdamW(ours)
        optimizer.step()
        return launches(lambda: (tn.nn.clip_grad_norm_(ours, 1.0, norm_type), optimizer.step()))

    assert count(20) == count(2)


def test_a_parameter_has_the_same_bits_alone():
    together, _ = parameters("cpu")
    alone = [tn.clone(x.detach()).requires_grad_() for x in together]
    for mine, other in zip(alone, together, strict=True):
        mine.grad = other.grad
        tn.optim.Adam([mine]).step()
    tn.optim.Adam(together).step()
    assert all(torch.equal(as_torch(a), as_torch(b)) for a, b in zip(alone, together, strict=True))


def test_parameters_that_share_memory_get_both_updates(device):
    memory = tn.zeros(30000, device=device)
    halves = [memory[:20000].detach().requires_grad_(), memory[10000:].detach().requires_grad_()]
    for half in halves:
        half.grad = tn.ones_like(half)
    tn.optim.SGD(halves, lr=1).step()
    assert memory.tolist() == [-1] * 10000 + [-2] * 10000 + [-1] * 10000
