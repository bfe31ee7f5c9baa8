"""torch.distributed.checkpoint saves a sharded model, also in the background, and loads it again."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import make_data, make_model, write_outcome
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader


def start():
    model = fully_shard(make_model(), mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_an_epoch():
    for inputs, targets in DataLoader(make_data(), 4, sampler=range(dist.get_rank(), 48, 2)):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
savers = dist.new_group(backend="gloo")  # a background save must not share the group that trains
model, optimizer = start()
losses, saves = [], []

train_an_epoch()
dcp.save(state(), checkpoint_id="first")
train_an_epoch()
saves.append(dcp.async_save(state(), checkpoint_id="second", process_group=savers))
train_an_epoch()
for save in saves:
    save.result()
dist.barrier()

model, optimizer = start()
dcp.load(loaded := state(), checkpoint_id="second")
set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
train_an_epoch()
assert losses[-6:] == losses[-12:-6]
write_outcome(losses, [weight.full_tensor() for weight in model.parameters()])
dist.destroy_process_group()
