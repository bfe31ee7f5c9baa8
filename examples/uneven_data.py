"""Two DDP models learn to agree, on ranks that hold different numbers of samples and skip short batches.

Run it with: instep run --nproc-per-node 3 examples/uneven_data.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import instep

BATCH_SIZE = 16


def train() -> tuple[list[float], nn.Module]:
    torch.manual_seed(dist.get_rank())
    samples = torch.randn(40 + 36 * dist.get_rank(), 12)
    loader = DataLoader(samples, batch_size=BATCH_SIZE, shuffle=True)
    towers = nn.ModuleList([DDP(nn.Linear(12, 4)), DDP(nn.Linear(12, 4))])
    optimizer = torch.optim.Adam(towers.parameters(), lr=0.02)

    job = instep.Job({"towers": towers, "optimizer": optimizer})
    losses = []
    for _ in job.epochs(3):
        # A rank that has run out gets fillers, which have no weight in gradients or metrics.
        for batch in job.batches(loader):
            with job.step() as step:
                if len(batch) < BATCH_SIZE:
                    step.skip("a short last batch")
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(towers[0](batch), towers[1](batch))
                loss.backward()
                optimizer.step()
                step.record(loss=loss)
        losses.append(job.metrics()["loss"])
    return losses, towers


if __name__ == "__main__":
    dist.init_process_group("gloo")
    losses, _ = train()
    if dist.get_rank() == 0:
        print("loss in each epoch:", *(f"{loss:.3f}" for loss in losses))
    dist.destroy_process_group()
