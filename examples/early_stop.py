"""A sweep over learning rates. In each trial, the first rank whose own loss is low enough stops all ranks.

Run it with: python examples/early_stop.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import instep

MAX_STEPS = 500


def train(rate: float) -> tuple[int, float]:
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(128, 6)
    # Only rank 0 has labels clean enough to reach the goal.
    targets = inputs[:, :1] + 0.4 * dist.get_rank() * torch.randn(128, 1)
    model = DDP(nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    # In the Job's state, since a job that restarts after its last step does not enter the loop.
    latest = {"loss": float("inf")}

    job = instep.Job({"model": model, "optimizer": optimizer, "latest": latest})
    for _ in job.batches(range(MAX_STEPS)):
        with job.step():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            latest["loss"] = loss.item()
            loss.backward()
            optimizer.step()
        if latest["loss"] < 0.02:
            job.stop()  # a `break` would leave the other ranks waiting
    return job.step_count, latest["loss"]


def trial(_rank: int, rate: float) -> int:
    dist.init_process_group("gloo")
    steps, _ = train(rate)
    dist.destroy_process_group()
    return steps


if __name__ == "__main__":
    for rate in (0.02, 0.1):
        print(f"rate {rate}: the ranks stopped at steps {instep.spawn(trial, args=(rate,), nprocs=2)}")
