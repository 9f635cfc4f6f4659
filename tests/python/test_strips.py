"""Maps of float32 arithmetic over wide rows, which the CPU runs in registers."""

import random

import numpy as np
import pytest

import tenfuse as tn

UNARY = ["negative", "abs", "sqrt", "relu"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "add", "multiply"]


def random_results(rng, arity):
    """A function of a library and the inputs. Its values are used once, often or not at all."""
    steps = [
        (rng.choice(names), [rng.randrange(max(count - 5, 0), count) for _ in range(taken)])
        for count in range(arity + 1, arity + rng.randint(3, 14))
        for names, taken in [(UNARY, 1) if rng.random() < 0.2 else (BINARY, 2)]
    ]
    chosen = [-1, *rng.sample(range(1, arity + len(steps)), rng.randint(0, 2))]

    def function(library, *inputs):
        values = [inputs[0] * 0.75, *inputs]
        for name, arguments in steps:
            apply = (lambda x: np.maximum(x, 0)) if (library, name) == (np, "relu") else None
            values.append((apply or getattr(library, name))(*(values[i] for i in arguments)))
        return tuple(values[i] for i in chosen)

    return function


@pytest.mark.parametrize("seed", range(4))
def test_each_element_is_numpys_exactly(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(100):
        rows, columns = rng.choice([1, 3, 18]), rng.choice([64, 200, 1100])
        shapes = [(rows, columns), (rows, columns), (columns,), (rows, 1), (1,)]
        inputs = [
            numbers.standard_normal(shape, np.float32)
            for shape in [shapes[0], *rng.choices(shapes, k=rng.randint(0, 3))]
        ]
        inputs[0][0, 3:6] = np.nan, np.inf, 0
        function = random_results(rng, len(inputs))
        with np.errstate(all="ignore"):
            expected = function(np, *inputs)
        found = tn.fused_map(lambda *x: function(tn, *x), *map(tn.asarray, inputs))  # noqa: B023
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours.numpy(), np.broadcast_to(theirs, ours.shape))


@pytest.mark.parametrize("shape", [(1, 64), (37, 200), (150, 1100), (3, 70000)])
def test_sums_along_both_axes(shape):
    def function(library, x, origin):
        distance = x - origin
        squares = distance * distance
        return distance, library.sum(squares, axis=-1), library.sum(distance + squares, axis=-2)

    numbers = np.random.default_rng(0)
    inputs = [numbers.standard_normal(each, np.float32) for each in (shape, (shape[0], 1))]
    found = tn.fused_map(lambda *x: function(tn, *x), *map(tn.asarray, inputs))
    expected = function(np, *(x.astype(np.float64) for x in inputs))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-6, atol=1e-6)
