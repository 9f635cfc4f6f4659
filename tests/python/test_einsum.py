"""einsum, tensordot and vecdot."""

import pytest
import torch

import tenfuse as tn
from arrays import check_case, check_second_derivative, every, raises, some_shape
from reference import assert_close, launches


def scaled(x):
    """Small enough that rounding between the steps stays within one result's tolerance."""
    return x / 2 if x.is_floating_point() else x


def einsum(rng, draw):
    sizes = {label: rng.choice([0, *[1, 2, 3, 4] * 6]) for label in "aZbcd"}
    batch, terms, inputs = some_shape(rng, (0, 2), smallest=1), [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4, 7])):
        labels = rng.choices(list(sizes), k=rng.randrange(4))
        own = {label: size if rng.random() < 0.9 else 1 for label, size in sizes.items()}
        shape = [own[label] for label in labels]
        if rng.random() < 0.3:
            at = rng.randint(0, len(labels))
            labels.insert(at, "...")
            shape[at:at] = batch[rng.randint(0, len(batch)) :]
        terms.append("".join(labels))
        inputs.append(scaled(draw(shape)))
    equation = rng.choice([",", ", "]).join(terms)
    if rng.random() < 0.7:
        used = [label for label in [*sizes, "..."] if label in equation]
        equation += "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    return lambda *x: tn.einsum(equation, *x), lambda *x: torch.einsum(equation, *x), inputs


def tensordot(rng, draw):
    summed = some_shape(rng, (0, 2))
    shapes = [*some_shape(rng, (0, 2)), *summed], [*summed, *some_shape(rng, (0, 2))]
    inputs, axes = [draw(shape) for shape in shapes], len(summed)
    if rng.random() < 0.6:
        inputs = [x.movedim(0, -1) for x in inputs]
        first, second = len(shapes[0]), len(shapes[1])
        axes = (
            [(first - len(summed) + i - 1) % first for i in range(len(summed))],
            [(i - 1) % second - second for i in range(len(summed))],
        )
    return lambda *x: tn.tensordot(*x, axes=axes), lambda *x: torch.tensordot(*x, axes), inputs


def vecdot(rng, draw):
    shape = some_shape(rng)
    other = shape[rng.randrange(len(shape)) :]
    axis = rng.randrange(-len(other), 0)
    other = [
        rng.choice([size, 1]) if i - len(other) != axis else size for i, size in enumerate(other)
    ]
    inputs = rng.sample([draw(shape), draw(other)], 2)
    return lambda *x: tn.vecdot(*x, axis=axis), lambda a, b: (a * b).sum(axis), inputs


@every(einsum, tensordot, vecdot)
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device, ["int64"], count=300 if case is einsum else 40)


@every(einsum, tensordot, vecdot)
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case, 20)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 5, 3, 4), (2, 6, 3, 4)]),
        ("bhqk,bkhd->bqhd", [(2, 3, 5, 6), (2, 6, 3, 4)]),
        ("nchw,oc->nohw", [(2, 3, 6, 7), (4, 3)]),
        ("abcd,cdef->abef", [(2, 3, 4, 5), (4, 5, 3, 2)]),
        ("bhd,bhd->bh", [(2, 3, 40), (2, 3, 40)]),
        ("ji,kj", [(4, 3), (5, 4)]),
        ("iij,jk->ik", [(3, 3, 4), (4, 5)]),
    ],
)
def test_a_pair_is_one_kernel_with_no_copy(equation, shapes, device):
    values = [torch.randn(shape) for shape in shapes]
    inputs = [tn.asarray(x, device=device) for x in values]
    assert launches(lambda: tn.einsum(equation, inputs)) == 1
    assert_close(tn.einsum(equation, *inputs), torch.einsum(equation, *values))


@pytest.mark.parametrize("count", [3, 9])
def test_a_chain_is_multiplied_from_its_narrow_end(count):
    """From the left, each product would be a matrix."""
    letters, identity = "abcdefghij", tn.eye(256)
    equation = ",".join(letters[i : i + 2] for i in range(count - 1)) + "," + letters[count - 1]
    vector = tn.randn(256)
    tn.reset_stats()
    before = tn.stats().peak_bytes
    y = tn.einsum(equation, *[identity] * (count - 1), vector)
    assert tn.stats().peak_bytes - before < 4 * identity.size
    assert y.tolist() == vector.tolist()


def test_dtypes_promote_and_then_are_matmuls():
    x = tn.full((2, 3), 100, dtype="int8")
    for equation, expected in [("ij,ij", 60000), ("ij,kl->", 360000), ("ij,ij,ij->", 6000000)]:
        y = tn.einsum(equation, *[x] * (equation.count(",") + 1))
        assert (y.dtype, y.item()) == ("int32", expected)
    assert tn.vecdot(x, tn.ones(3, dtype="float16")).dtype == "float16"


X = tn.zeros((2, 3))


@pytest.mark.parametrize(
    "equation",
    [
        *(
            "",
            "i",
            "ijk",
            "ij,j",
            "ij->k",
            "ij->ii",
            "ij->i->j",
            "ij->i,j",
            "ij-",
            "i1",
            "i\0j",
            "ié",
        ),
        *("..ij", "....ij", "......", "...ijk", "ij->" + "i" * 99, "i" * 99),
    ],
    ids=ascii,
)
def test_a_bad_equation_is_refused(equation):
    raises(tn.InvalidArgument, "einsum", lambda: tn.einsum(equation, X))


@pytest.mark.parametrize(
    ("error", "op", "work"),
    [
        (tn.InvalidArgument, "einsum", lambda: tn.einsum("")),
        (tn.ShapeMismatch, "einsum", lambda: tn.einsum("ij,jk", X, X)),
        (tn.ShapeMismatch, "einsum", lambda: tn.einsum("...,...", X, X.T)),
        (tn.ShapeMismatch, "einsum", lambda: tn.einsum("ii", X)),
        (tn.DTypeMismatch, "einsum", lambda: tn.einsum("ij,ij", X > 0, X > 0)),
        (tn.InvalidArgument, "tensordot", lambda: tn.tensordot(X, X, 3)),
        (tn.InvalidArgument, "tensordot", lambda: tn.tensordot(X, X, ([0, 1], [0]))),
        (tn.ShapeMismatch, "tensordot", lambda: tn.tensordot(X, X[:1], 1)),
        (TypeError, "tensordot", lambda: tn.tensordot(X, X, [0])),
        (tn.ShapeMismatch, "vecdot", lambda: tn.vecdot(X, X[:, :1])),
        (tn.BroadcastIncompatible, "vecdot", lambda: tn.vecdot(X, tn.ones((3, 3)))),
    ],
)
def test_an_error_names_its_op(error, op, work):
    raises(error, op, work)
