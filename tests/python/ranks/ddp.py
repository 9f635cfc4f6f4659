"""One of torchrun's two ranks: fused layers under DistributedDataParallel, beside one process."""

import copy

import pytest
import torch
from torch import distributed, nn

import tenfuse as tn
import tenfuse.torch as tt

distributed.init_process_group("gloo")
torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 3))
fused = copy.deepcopy(whole)
assert tt.fuse_modules(fused) == 1
shared = nn.parallel.DistributedDataParallel(fused, gradient_as_bucket_view=True)
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (whole, shared)]
for batch in torch.randn(5, 2, 8, 6):
    whole(batch).square().mean().backward()
    shared(batch[distributed.get_rank()]).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
torch.testing.assert_close(fused.state_dict(), whole.state_dict())
with pytest.raises(tn.BackendUnavailable, match="torchrun"):
    tn.distributed.get_world_size()
distributed.barrier()
distributed.destroy_process_group()
print("passed")
