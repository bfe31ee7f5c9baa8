"""One rank meets a batch that is too large. It drops that batch, the others repeat theirs, and all go on.

Run it with: instep run --nproc-per-node 2 examples/out_of_memory.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import instep


def train() -> tuple[instep.Job, nn.Module]:
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch_sizes = [32] * 40
    if dist.get_rank() == 1:
        batch_sizes[17] = 10**15

    job = instep.Job({"model": model, "optimizer": optimizer})
    for size in job.batches(batch_sizes):
        with job.step():
            inputs = torch.randn(size, 8)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
    return job, model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    job, _ = train()
    if dist.get_rank() == 0:
        print(f"finished {job.step_count} steps")
    dist.destroy_process_group()
