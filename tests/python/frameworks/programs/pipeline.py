"""Two pipeline stages under the 1F1B schedule."""

import torch
import torch.distributed as dist
from common import make_data, make_model, write_outcome
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
rank = dist.get_rank()
part = make_model()[:2] if rank == 0 else make_model()[2:]
stage = PipelineStage(part, rank, 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=mse_loss)
optimizer = torch.optim.AdamW(part.parameters(), lr=0.01)

losses = []
for _ in range(3):
    for inputs, targets in DataLoader(make_data(), 8):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=(parts := []))
            losses.append(torch.stack(parts).mean().item())
        optimizer.step()
    dist.barrier()
write_outcome(losses, part.parameters())
dist.destroy_process_group()
