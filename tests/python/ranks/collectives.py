"""One of three ranks. Each can work out every rank's values, and so the answers."""

import sys

import numpy as np
import pytest

import tenfuse as tn
from tenfuse import distributed

RANKS, RANK = 3, distributed.get_rank()


def values_of(rank):
    return np.random.default_rng(rank).integers(0, 5, (4, 6))


def check_values(device):
    everyone = np.stack([values_of(rank) for rank in range(RANKS)])
    for dtype in ("float32", "bfloat16", "int32", "uint8", *["float64"] * (device == "cpu")):
        for op in ("sum", "prod", "max", "min"):
            x = tn.asarray(values_of(RANK), dtype=dtype).to(device)
            distributed.all_reduce(x if op == "sum" else x.T, op)
            assert x.tolist() == getattr(everyone, op)(0).tolist()
        x = tn.asarray(values_of(RANK), dtype=dtype).to(device)
        distributed.broadcast(x[:, ::2], src=2)
        expected = np.where(np.arange(6) % 2 == 0, values_of(2), values_of(RANK))
        assert x.tolist() == expected.tolist()
    for op in ("max", "min"):
        x = tn.asarray(np.where(np.arange(RANKS) == RANK, np.nan, 1), dtype="float32").to(device)
        distributed.all_reduce(x, op)
        assert np.isnan(x.numpy()).all()
    distributed.all_reduce(tn.ones((0, 2), device=device))


def check_gradients(device):
    x = tn.randn((RANKS, 5, 4), generator=tn.Generator(0)).to(device)
    tn.manual_seed(RANK)
    model = tn.nn.Sequential(tn.nn.Linear(4, 7), tn.nn.Tanh(), tn.nn.Linear(7, 1)).to(device)
    for tensor in model.state_dict().values():
        distributed.broadcast(tensor)
    expected = tn.grad((model(x) ** 2).mean(), model.parameters())
    rare, unused, half = (tn.ones(2, device=device, requires_grad=True) for _ in range(3))
    half = half.detach().astype("float16")
    for bucket_bytes in (0, 64, 1 << 20):
        model.zero_grad()
        (model(x[RANK]) ** 2).mean().backward()
        rare.grad = tn.full_like(rare, 6) if RANK == 1 else None
        half.grad = tn.full_like(half, 60000)
        distributed.average_gradients([*model.parameters(), rare, unused, half], bucket_bytes)
        for parameter, grad in zip(model.parameters(), expected, strict=True):
            np.testing.assert_allclose(parameter.grad.numpy(), grad.numpy(), atol=1e-6)
        assert (rare.grad.tolist(), unused.grad, half.grad.tolist()) == ([2, 2], None, [60000] * 2)


def check_mistakes():
    with pytest.raises(tn.InvalidArgument, match="shapes"):
        distributed.all_reduce(tn.ones((2, 3) if RANK else (3, 2)))
    with pytest.raises(tn.InvalidArgument, match="another collective"):
        distributed.broadcast(tn.ones(1)) if RANK else distributed.barrier()
    x = tn.ones(2, requires_grad=True)
    y = (x * x).sum()
    distributed.all_reduce(x)
    with pytest.raises(tn.InvalidArgument, match="in place"):
        y.backward()


assert (distributed.get_world_size(), distributed.get_local_rank()) == (RANKS, RANK)
check_mistakes()
check_values(sys.argv[1])
check_gradients(sys.argv[1])
print("passed")
