"""The fused loss of `fuse_modules`, and the logits that it puts off."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tenfuse.torch as tt
from fused_models import assert_same, pair_of
from reference import assert_close
from tenfuse.torch._backend import compile_graph
from tenfuse.torch._head import lazy_linear

WORDS = 24


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), labels.flatten(), **options)


class Model(nn.Module):
    def __init__(self, loss=flat, is_tied=False):
        super().__init__()
        self.loss = loss
        self.words, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS, bias=not is_tied)
        if is_tied:
            self.head.weight = self.words.weight

    def forward(self, tokens, labels=None):
        logits = self.head(self.words(tokens))
        return logits if labels is None else (self.loss(logits, labels), logits)


def batch(device="cpu"):
    tokens, labels = torch.randint(WORDS, (2, 3, 5), device=device)
    labels[0, 3:] = -100
    return tokens, labels


def is_fused(model):
    return tt.explain(model).endswith("fused head: linear_cross_entropy")


def is_computed(logits):
    return logits._step.head.is_computed


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(logits, labels):
    logits.register_hook(lambda grad: 2 * grad)
    return flat(logits, labels)


def changes_a_copys_source(logits, labels):
    doubled = logits * 2
    logits[..., 0] += 1
    return flat(doubled, labels) + flat(logits, labels)


def class_weights(labels):
    return torch.linspace(0, 2, WORDS, device=labels.device)


FUSED = {
    "flat": flat,
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[..., 1:]),
    "soft cap": lambda z, y: flat(torch.tanh(z / 2.0) * 2, y),
    "module": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1)(z.flatten(0, 1), y.flatten()),
    "sum": lambda z, y: flat(z, y.clamp(min=1), reduction="sum", ignore_index=1),
    "none": lambda z, y: flat(z, y, reduction="none"),
    "class weights": lambda z, y: flat(z, y, weight=class_weights(y)),
    "twice": lambda z, y: flat(z[:1], y[:1]) + flat(3 * z[1:], y[1:]),
    "read afterwards": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
}
LEFT = {
    "classes first": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "probabilities": lambda z, y: F.cross_entropy(z.view(-1, WORDS), z.new_ones(15, WORDS) / WORDS),
    "some classes": lambda z, y: F.cross_entropy(z[..., :20].flatten(0, 1), y.flatten() % 20),
    "other rows": lambda z, y: F.cross_entropy(z.view(5, -1), y[1]),
    "in place": lambda z, y: flat(z.mul_(2), y),
    "in place on a view": lambda z, y: flat((z[:, 1:].mul_(2), z)[1], y),
    "in place on its shape": lambda z, y: flat(z.transpose_(0, 1), y.T),
    "a copy's source changed": changes_a_copys_source,
    "rounded": lambda z, y: flat(z.bfloat16().float(), y),
    "detached": lambda z, y: flat(z.detach(), y) * z.mean(),
    "another gradient": lambda z, y: flat(Reversal.apply(z), y),
    "hook": hooked,
    "checkpoint": lambda z, y: checkpoint(flat, z, y, use_reentrant=False),
    "reentrant checkpoint": lambda z, y: checkpoint(flat, z, y, use_reentrant=True),
}


@pytest.mark.parametrize("is_tied", [False, True], ids=["bias", "tied"])
@pytest.mark.parametrize("name", FUSED)
def test_the_loss_the_logits_and_the_gradients_of_both_are_kept(name, is_tied, torch_device):
    plain, fused = pair_of(Model(FUSED[name], is_tied).to(torch_device))
    assert assert_same(plain, fused, *batch(torch_device)) and is_fused(fused)


@pytest.mark.parametrize("name", LEFT)
def test_a_loss_that_differs_gets_real_logits(name):
    plain, fused = pair_of(Model(LEFT[name]))
    precision = "bfloat16" if name == "rounded" else None
    assert not assert_same(plain, fused, *batch(), precision=precision) and not is_fused(fused)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_half_precision_keeps_its_dtypes(autocast, torch_device):
    plain, fused = pair_of(Model().to(torch_device, torch.float32 if autocast else torch.bfloat16))
    with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
        assert assert_same(plain, fused, *batch(torch_device), precision="bfloat16")


def test_without_labels_or_gradients_the_logits_are_an_ordinary_tensor():
    fused, (tokens, labels) = pair_of(Model())[1], batch()
    assert type(fused(tokens)) is torch.Tensor
    with torch.no_grad():
        assert type(fused(tokens, labels)[1]) is torch.Tensor
    fused(tokens, labels)
    assert type(fused.head) is nn.Linear and not fused.head._forward_hooks


def stored(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(x):
    with torch.inference_mode():
        x.sum()
    return x[0].mul_(2)


READS = {
    "argmax": lambda z: z.argmax(-1),
    "numpy": lambda z: torch.from_numpy(z.float().detach().numpy()),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "data": lambda z: z.data,
    "cpu": lambda z: z.cpu(),
    "repr": lambda z: torch.tensor(len(repr(z[:1, :1]).split(","))),
    "cat": lambda z: torch.cat([z, z]),
    "save": stored,
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "DLPack": lambda z: torch.from_dlpack(z.detach()),
    "tenfuse": lambda z: tt.softmax(z),
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("read", READS)
def test_the_first_use_computes_the_logits_and_they_then_outlive_a_step(read):
    (plain, fused), inputs = pair_of(Model()), batch()
    loss, logits = fused(*inputs)
    loss.backward()
    assert not is_computed(logits.float().clone()) and logits.shape == (3, 5, WORDS)
    found, expected = READS[read](logits), plain(*inputs)[1]
    torch.optim.SGD(fused.parameters(), lr=1).step()
    assert type(found) is torch.Tensor
    assert_close(found, READS[read](expected))
    assert_close(logits + 0, expected)


STEPS = {
    "SGD": lambda m: torch.optim.SGD(m.parameters(), lr=1).step(),
    "fused AdamW": lambda m: torch.optim.AdamW(m.parameters(), fused=True).step(),
    "through data": lambda m: m.head.weight.data[3, 2].add_(1e-3),
    "freed": lambda m: m.head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_first_use_after_the_weight_has_changed_names_the_way_out(step):
    fused = pair_of(Model())[1]
    loss, logits = fused(*batch())
    loss.backward()
    STEPS[step](fused)
    with pytest.raises(RuntimeError, match=r"fuse_modules\(model, loss=False\)"):
        logits.argmax(-1)


@pytest.mark.parametrize(
    "change", [lambda w: w.mul_(0.5), torch.Tensor.neg_, lambda w: w.copy_(w.roll(1, 1))]
)
def test_a_change_that_keeps_the_sum_of_each_rows_bits_is_seen(change):
    weight = torch.randn(600, 512, requires_grad=True)
    logits = lazy_linear(torch.randn(3, 512), weight, None)
    change(weight.data)
    with pytest.raises(RuntimeError, match="has since been changed"):
        logits.argmax(-1)


def test_explain_tells_of_a_loss_that_a_replaced_forward_hides():
    model = Model()
    model.forward = model.forward
    tt.fuse_modules(model)
    assert tt.explain(model) == "the model (Model): left its loss: its forward has been replaced"


def test_the_way_out_gives_ordinary_logits():
    fused = pair_of(Model())[1]
    with pytest.raises(RuntimeError, match=r"retain_grad: .*loss=False"):
        fused(*batch())[1].retain_grad()
    assert tt.fuse_modules(fused, loss=False) == 0
    assert type(fused) is Model and type(fused(*batch())[1]) is torch.Tensor


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.head.register_forward_hook(lambda _, x, y: y * x[0].sum()),
        lambda m: setattr(m, "head", nn.Sequential(m.head, nn.Tanh())),
        lambda m: m.requires_grad_(False),
    ],
    ids=["hook", "replaced", "frozen"],
)
def test_a_head_that_is_no_longer_plain_runs_as_it_is(change):
    plain, fused = pair_of(Model())
    change(plain), change(fused)
    assert not assert_same(plain, fused, *batch())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_the_head_recomputes_what_it_computed(use_reentrant):
    class Checkpointed(Model):
        def forward(self, tokens, labels):
            hidden = self.words(tokens)
            return checkpoint(
                lambda x: flat(self.head(x), labels), hidden, use_reentrant=use_reentrant
            )

    assert_same(*pair_of(Checkpointed()), *batch())


def test_another_thread_may_call_the_head_meanwhile():
    def loss(logits, labels):
        thread = threading.Thread(target=lambda: seen.append(fused.head(torch.ones(2, 8))))
        thread.start(), thread.join()
        return flat(logits, labels)

    seen, fused = [], pair_of(Model(loss))[1]
    fused(*batch())
    assert type(seen[0]) is torch.Tensor and seen[0].shape == (2, WORDS) and is_fused(fused)


@pytest.mark.parametrize("loss", [True, False])
def test_the_compiler_backend_fuses_the_loss_too(loss):
    plain = Model(FUSED["soft cap"])
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(plain), backend=compile_graph, options={"loss": loss})
    assert_same(plain, compiled, *batch())
    logits = compiled(*batch())[1]
    assert not is_computed(logits) if loss else type(logits) is torch.Tensor
