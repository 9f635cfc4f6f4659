"""Holds a model after `fuse_modules` to its unfused twin."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import tenfuse.torch as tt
from reference import assert_close, launches


def pair_of(model):
    """The model, and a fused copy."""
    fused = copy.deepcopy(model)
    tt.fuse_modules(fused)
    return model, fused


def uses_tenfuse(model, *args):
    return launches(lambda: model(*args)) > 0


def results_and_gradients(model, args, kwargs):
    torch.manual_seed(0)
    model.zero_grad()
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    outputs = tree_leaves(model(*[x.clone() for x in leaves], **kwargs))
    results = [y for y in outputs if torch.is_tensor(y) and y.is_floating_point()]
    weighted = [(y * torch.randn(y.shape).to(y)).sum() for y in results if y.requires_grad]
    if weighted:
        sum(weighted).backward()
    return [*results, *[x.grad for x in (*leaves, *model.parameters())]]


def assert_same(plain, fused, *args, precision=None, **kwargs):
    """Compares the results and every gradient, and tells whether tenfuse's kernels ran."""
    expected, found = results_and_gradients(plain, args, kwargs), []
    count = launches(lambda: found.extend(results_and_gradients(fused, args, kwargs)))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.dtype == theirs.dtype
            assert_close(ours, theirs, precision)
    return count > 0
