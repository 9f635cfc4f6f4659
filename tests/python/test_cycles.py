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


def test_a_captured_step_keeps_its_schedule(device):
    owner = Owner(device)
    graph, optimizer = owner.graph(), owner.optimizer
    del owner
    gc.collect()
    optimizer.lr = 5
    graph.replay()
    assert optimizer.lr == 1
