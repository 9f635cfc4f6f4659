"""One of torchrun's two ranks: fused models under DDP and FSDP2, beside one unfused process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tenfuse as tn
import tenfuse.torch as tt


class Layer(nn.Module):
    """A norm, a frozen projection with a low-rank update, and an MLP."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6))
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.update = nn.Sequential(nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False))
        self.mlp = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x):
        hidden = self.scale * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
        return x + self.mlp(self.base(hidden) + 2 * self.update(hidden))


class Model(nn.Module):
    def __init__(self, use_reentrant=None):
        super().__init__()
        self.use_reentrant = use_reentrant
        self.words, self.head = nn.Embedding(16, 6), nn.Linear(6, 16, bias=False)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, tokens, labels):
        x = self.words(tokens)
        for layer in self.layers:
            is_plain = self.use_reentrant is None
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.use_reentrant)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.view(-1, 16), labels.flatten()), "logits": logits}


def sharded(model, has_own_group=False):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, *[model.head] * has_own_group, model):
        fully_shard(module, mesh=mesh)
    return model


def check(whole, distribute, fuses_loss=True):
    fused = copy.deepcopy(whole)
    tt.fuse_modules(fused)
    shared = distribute(fused)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (whole, shared)]
    for tokens, labels in torch.randint(16, (3, 2, 2, 4, 5)):
        whole(tokens, labels)["loss"].backward()
        outputs = shared(tokens[distributed.get_rank()], labels[distributed.get_rank()])
        outputs["loss"].backward()
        assert not fuses_loss or not outputs["logits"]._step.head.is_computed
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = fused.state_dict().items()
    found = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in state}
    torch.testing.assert_close(found, whole.state_dict())
    steps = "fused: rms_norm; linear with a LoRA update; mlp with gelu and a residual"
    assert tt.explain(fused).count(steps) == 2


distributed.init_process_group("gloo")
torch.manual_seed(0)
DDP = nn.parallel.DistributedDataParallel
check(Model(use_reentrant=True), lambda model: DDP(model, gradient_as_bucket_view=True))
check(Model(use_reentrant=False), lambda model: DDP(model, find_unused_parameters=True))
check(Model(), sharded)
check(Model(), lambda model: sharded(model, has_own_group=True), fuses_loss=False)
frozen = Model(use_reentrant=False)
frozen.head.requires_grad_(False)
check(frozen, sharded)
with pytest.raises(tn.BackendUnavailable, match="torchrun"):
    tn.distributed.get_world_size()
distributed.barrier()
distributed.destroy_process_group()
print("passed")
