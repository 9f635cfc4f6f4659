"""Attention in PyTorch's float64, with the scores written out, and its comparison with tenfuse."""

import math

import torch

import tenfuse as tn
from reference import as_torch, assert_close, name_of, randn, strided

# The error's norm over the answer's. PyTorch's fused kernels have about a third of each.
RELATIVE = {"float64": 1e-12, "float32": 3e-6, "float16": 1.2e-3, "bfloat16": 1e-2}
PER_SEQUENCE = ("kv_start", "kv_length", "q_offset")


def attention(query, key, value, score_mod=None, mask_mod=None, *, keep=None, **options):
    """The output and the log-sum-exp. `keep` multiplies the weights."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scale = options.get("scale")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    b, h, q, k = (
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    )
    start, length, offset = (
        options[name].to(query.device).view(-1, 1, 1, 1) if name in options else default
        for name, default in zip(PER_SEQUENCE, (0, key.shape[2], 0), strict=True)
    )
    visible = (k >= start) & (k < start + length)
    if mask_mod:
        visible = visible & mask_mod(b, h, q + offset, k)
    if score_mod:
        scores = score_mod(scores, b, h, q + offset, k) + torch.zeros_like(scores)
    scores = scores.where(visible, -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    output = (weights if keep is None else weights * keep) @ value
    output.lse = lse
    return output, lse


def causal(b, h, q, k):
    return q >= k


def assert_near(actual, expected, dtype, factor=1):
    """Close in every element, and in the norm, which sees errors that are small beside 1."""
    assert_close(actual, expected, dtype, factor)
    actual, expected = as_torch(actual).double(), as_torch(expected)
    finite = expected.isfinite()
    error, norm = (actual - expected)[finite].norm(), expected[finite].norm()
    # Where a query sees one key, the true gradients are 0, and ours the rounding of terms near 1.
    floor = math.sqrt(expected.numel()) * (1 if norm < 1e-9 else 0.02)
    assert error <= factor * RELATIVE[dtype] * max(norm, floor)


def operands(dtype, batch, heads, groups, queries, keys, width, value_width=None):
    return [
        randn([batch, heads, queries, width], dtype),
        randn([batch, groups, keys, width], dtype),
        randn([batch, groups, keys, value_width or width], dtype),
    ]


def laid_out(x, device, rng):
    """A copy in one of the layouts that models have, or with any strides at all."""
    kind = rng.choice(["contiguous", "heads last", "sliced", "any"]) if x.ndim == 4 else "any"
    if kind == "any":
        return strided(x, device, rng)
    if kind == "contiguous":
        return tn.from_dlpack(x, device=device, copy=True)
    batch, heads, length, width = x.shape
    shape = (batch, length, 3 if kind == "sliced" else 1, heads, width)
    view = tn.transpose(tn.zeros(shape, dtype=name_of(x.dtype), device=device)[:, :, -1], 1, 2)
    view[...] = tn.from_dlpack(x)
    return view.detach()


def compare(ours, theirs, values, device, rng, factor=1):
    """Holds `ours` to `theirs` in results and gradients, and to itself bit for bit.

    Each takes the tensors and gives a tuple. The first tensor's dtype sets the tolerance.
    """
    dtype, home = name_of(values[0].dtype), "cuda" if device == "cuda" else "cpu"
    home = home if torch.cuda.is_available() else "cpu"
    inputs = [laid_out(x, device, rng) for x in values]
    leaves = [x.requires_grad_() for x in inputs if tn.is_floating(x.dtype)]
    wide = [x.to(home) for x in values]
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in wide]

    expected = theirs(*wide)
    seeds = [randn(y.shape, dtype) for y in expected]
    total = sum(
        (y.nan_to_num(neginf=0) * g.to(y)).sum() for y, g in zip(expected, seeds, strict=True)
    )
    differentiable = [x for x in wide if x.requires_grad]
    wanted = torch.autograd.grad(total, differentiable, materialize_grads=True, retain_graph=True)
    seeds = [laid_out(g, device, rng) for g in seeds]

    def run():
        results = ours(*inputs)
        if len(results) == 1:
            return [*results, *tn.grad(results[0], leaves, seeds[0])]
        total = sum((y * g).sum() for y, g in zip(results, seeds, strict=True))
        return [*results, *tn.grad(total, leaves)]

    found = run()
    for actual, reference in zip(found, expected, strict=False):
        assert_near(actual, reference, dtype, factor)
    # Backward reads the rounded output, as every fused kernel's does, and where a query sees few
    # keys that rounding outlasts the cancelling terms. It acts as a gradient of the log-sum-exp, so
    # the exact backward from our output is known too.
    rounding = as_torch(found[0]).to(expected[0]) - expected[0].detach()
    drift = (rounding * as_torch(seeds[0]).to(rounding)).sum(-1)
    total = total - (expected[0].lse.nan_to_num(neginf=0) * drift).sum()
    from_ours = torch.autograd.grad(total, differentiable, materialize_grads=True)
    for actual, *references in zip(found[len(expected) :], wanted, from_ours, strict=True):
        errors = [(as_torch(actual) - each.cpu()).norm() for each in references]
        assert_near(actual, references[bool(errors[1] < errors[0])], dtype, factor)
    for leaf, gradient in zip(leaves, found[len(expected) :], strict=True):
        assert gradient.dtype == leaf.dtype
    for first, second in zip(found, run(), strict=True):
        assert torch.equal(as_torch(first), as_torch(second))
    with tn.no_grad():
        assert torch.equal(as_torch(ours(*inputs)[0]), as_torch(found[0]))


def compare_fused(make, values, device, rng, *, blocks=False, lse=False, factor=1, **options):
    """`make(library, *tables)` gives the two functions; `values` are the operands and tables."""
    on_device = {
        name: tn.from_dlpack(x, device=device) if name in PER_SEQUENCE else x
        for name, x in options.items()
    }

    def ours(query, key, value, *tables):
        score_mod, mask_mod = make(tn, *tables)
        if blocks and mask_mod:
            mask_mod = tn.create_block_mask(mask_mod, *query.shape[:3], key.shape[2], device)
        results = tn.fused_attention(
            query, key, value, score_mod, mask_mod, enable_gqa=True, return_lse=lse, **on_device
        )
        return results if lse else (results,)

    def theirs(query, key, value, *tables):
        return attention(query, key, value, *make(torch, *tables), **options)[: 1 + lse]

    compare(ours, theirs, values, device, rng, factor)
