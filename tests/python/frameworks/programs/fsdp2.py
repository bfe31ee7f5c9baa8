"""FSDP2, with clipped gradients and a full state dict after each epoch."""

import torch
import torch.distributed as dist
from common import make_data, make_model, write_outcome
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = make_model()
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(make_data())

losses = []
for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(sampler.dataset, 4, sampler=sampler):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    dist.barrier()
write_outcome(losses, weights.values())
dist.destroy_process_group()
