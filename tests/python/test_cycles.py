"""An object is collected although a function that tenfuse keeps refers back to it."""

import gc
import weakref

import pytest

import tenfuse as tn


class Doubling(tn.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.owner.factor(0) * 2, None


class Owner:
    def __init__(self, device="cpu"):
        self.w = tn.ones(2, device=device, requires_grad=True)
        self.optimizer = tn.optim.SGD([self.w], lr=1)

    def factor(self, step):
        return 1.0

    def block(self, x):
        return tn.sin(x * self.w) * x

    def schedule(self):
        kinds = tn.optim.lr_scheduler
        return kinds.SequentialLR(self.optimizer, [kinds.LambdaLR(self.optimizer, self.factor)], [])

    def graph(self):
        schedule = self.schedule()
        return tn.capture(lambda: (self.block(self.w), schedule.step()), self.w.device)

    def checkpoint(self):
        return tn.checkpoint(self.block, self.w)

    def loss(self):
        y = tn.checkpoint(lambda x: tn.checkpoint(self.block, x), self.checkpoint())
        return (y * y + y).sum()

    def function(self):
        return Doubling.apply(self.w, self).sum()

    def epilogue(self):
        return tn.fused_map(lambda x: x * self.factor(0), self.w)


@pytest.mark.parametrize(
    "kind", ["schedule", "graph", "checkpoint", "loss", "function", "epilogue"]
)
def test_the_cycle_is_collected(kind, device):
    owner = Owner(device)
    owner.held = getattr(owner, kind)()
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("kind", ["checkpoint", "loss", "function"])
def test_a_graph_that_is_still_in_use_keeps_its_function(kind):
    owner, plain = Owner(), Owner()
    owner.held = getattr(owner, kind)()
    w, loss = owner.w, (owner.held * 1).sum()
    del owner
    gc.collect()
    loss.backward()
    getattr(plain, kind)().sum().backward()
    assert w.grad.tolist() == plain.w.grad.tolist()


def sharing(kind):
    """An owner with several tensors on one graph."""
    owner = Owner()
    owner.y = getattr(owner, kind)()
    owner.terms = [owner.y * 2, owner.y * 3]
    owner.total = (owner.terms[0] + owner.terms[1]).sum()
    return owner


def assert_is_whole(term, w, kind):
    """`term` is twice the result of `kind` for the weight `w`."""
    plain = Owner()
    term.sum().backward()
    (getattr(plain, kind)() * 2).sum().backward()
    assert w.grad.tolist() == plain.w.grad.tolist()


@pytest.mark.parametrize("kind", ["checkpoint", "loss", "function"])
class TestTensorsThatShareAGraph:
    def test_their_cycle_is_collected(self, kind):
        owner = sharing(kind)
        references = [weakref.ref(owner), weakref.ref(owner.y)]
        del owner
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        assert not any(type(each) is Owner and hasattr(each, "terms") for each in gc.get_objects())

    def test_any_one_of_them_keeps_the_function(self, kind):
        owner = sharing(kind)
        term, w, reference = owner.terms[0], owner.w, weakref.ref(owner)
        del owner
        gc.collect()
        assert reference() is not None
        assert_is_whole(term, w, kind)

    def test_a_finalizer_may_go_on_with_the_graph(self, kind):
        rescued = []

        class Rescuer:
            def __del__(self):
                rescued.extend([self.owner.y * 2, self.owner.w])

        owner = sharing(kind)
        owner.rescuer = Rescuer()
        owner.rescuer.owner = owner
        del owner
        gc.collect()
        assert_is_whole(*rescued, kind)


def test_a_captured_step_keeps_its_schedule(device):
    owner = Owner(device)
    graph, optimizer = owner.graph(), owner.optimizer
    del owner
    gc.collect()
    optimizer.lr = 5
    graph.replay()
    assert optimizer.lr == 1
