"""A compiled DDP model, and a compiled function with a functional collective."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from common import make_data, make_model, write_outcome
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


@torch.compile(fullgraph=True)
def mean_over_ranks(value):
    return functional.all_reduce(value / dist.get_world_size(), "sum", dist.group.WORLD)


dist.init_process_group("gloo")
model = torch.compile(DistributedDataParallel(make_model()))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(make_data())

losses = []
for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(sampler.dataset, 4, sampler=sampler):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    losses.append(mean_over_ranks(loss.detach()).item())
write_outcome(losses, model.parameters())
dist.destroy_process_group()
