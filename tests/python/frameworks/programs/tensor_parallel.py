"""Tensor parallelism on a DeviceMesh, which makes the process group itself."""

import torch
import torch.distributed as dist
from common import make_data, make_model, write_outcome
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
model = parallelize_module(make_model(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

losses = []
for _ in range(3):
    for inputs, targets in DataLoader(make_data(), 8):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = [weight.full_tensor() for weight in model.parameters()]
write_outcome(losses, weights)
dist.destroy_process_group()
