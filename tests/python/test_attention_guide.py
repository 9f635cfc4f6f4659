"""The recipes of docs/attention.md, against PyTorch's float64 with their masks written out."""

import math

import pytest
import torch

import tenfuse as tn
from attention_reference import assert_near
from processes import ROOT
from reference import as_torch
from test_manual import snippets

Q, K = torch.arange(256)[:, None], torch.arange(256)
SLOPES = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None]


@pytest.fixture(scope="module")
def guide():
    names = {}
    for snippet in snippets(ROOT / "docs" / "attention.md", "python"):
        exec(snippet.text, names)
    return names


def wide(guide, *names):
    return [as_torch(guide[name]).double().requires_grad_() for name in names]


def scores_of(query, key):
    return query @ key.mT / math.sqrt(32)


def hidden(scores, visible):
    return scores.masked_fill(~visible, -math.inf)


def in_documents(scores):
    blocks = [[torch.ones(n, n) for n in lengths] for lengths in ((100, 156), (30, 200, 26))]
    together = torch.stack([torch.block_diag(*each) for each in blocks])
    return hidden(scores, together.tril().bool()[:, None])


def after_prefixes(scores):
    visible = torch.ones(2, 1, 256, 256).tril().bool()
    visible[0, ..., :40] = visible[1, ..., :170] = True
    return hidden(scores, visible)


def with_a_sink(scores, sinks):
    return torch.cat([hidden(scores, Q >= K), sinks[..., None].expand(2, 4, 256, 1)], -1)


WINDOW = torch.ones(256, 256).tril().triu(-63).bool()
RECIPES = {
    "windowed": (lambda s: hidden(s, WINDOW), []),
    "with_alibi": (lambda s: hidden(s - SLOPES * (Q - K), Q >= K), []),
    "capped": (lambda s: hidden(2 * (s / 2).tanh(), WINDOW), []),
    "packed": (in_documents, []),
    "with_prefix": (after_prefixes, []),
    "biased": (lambda s, table: s + table[:, (K - Q).clamp(-32, 32) + 32], ["table"]),
    "with_sinks": (with_a_sink, ["sinks"]),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_the_right_values_and_gradients(name, guide):
    change, learned = RECIPES[name]
    names = ["query", "key", "value", *learned]
    query, key, value, *rest = leaves = wide(guide, *names)
    expected = change(scores_of(query, key), *rest).softmax(-1)[..., :256] @ value
    seed = torch.randn(expected.shape)
    found = tn.grad(guide[name], [guide[each] for each in names], tn.from_dlpack(seed))
    wanted = torch.autograd.grad(expected, leaves, seed.double())
    for actual, reference in zip([guide[name], *found], [expected, *wanted], strict=True):
        assert_near(actual, reference.detach(), "float32", 4)


def test_a_paged_cache_is_its_pages_in_order(guide):
    query, *pool = wide(guide, "query", "pool_keys", "pool_values")
    pages = torch.tensor([[1, 4], [3, 0]])
    key, value = (x[0].unflatten(1, (5, 128))[:, pages].transpose(0, 1).flatten(2, 3) for x in pool)
    expected = hidden(scores_of(query, key), Q >= K).softmax(-1) @ value
    assert_near(guide["from_pages"], expected.detach(), "float32")


def test_the_replayed_step_attends_from_the_next_position(guide):
    query, key, value = wide(guide, "newest", "keys", "values")
    visible = (torch.tensor([0, 7]).view(2, 1, 1, 1) <= K) & (K <= 21)
    expected = hidden(scores_of(query, key) - SLOPES * (21 - K), visible).softmax(-1) @ value
    assert_near(guide["decoded"], expected.detach(), "float32")
