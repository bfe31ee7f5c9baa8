"""A Job that trains until it is told to stop, and what its output says of it."""

import re
from typing import NamedTuple

# Every step adds exactly 1 to the weight, whatever the number of ranks, so it counts the applied updates.
SCRIPT = """
import os, sys, time
import torch
import torch.distributed as dist
import instep

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
job = instep.Job({"model": model, "optimizer": optimizer}, checkpoint_dir=os.environ.get("CHECKPOINTS"))
print(f"rank {rank} of {size} begins at {job.step_count} with the first text", flush=True)
for _ in job.batches(range(10**6)):
    with job.step() as step:
        optimizer.zero_grad()
        (-model(torch.ones(1, dtype=torch.float64))).backward()
        optimizer.step()
    if step.committed and os.environ["LOCAL_RANK"] == "0":
        print(f"step {job.step_count} of {size} ranks, weight {layer.weight.item():.3f}.", flush=True)
    if os.path.exists(sys.argv[1]):
        job.stop()
    time.sleep(0.05)
print(f"rank {rank} ends at {job.step_count}, weight {layer.weight.item():.3f}", flush=True)
dist.destroy_process_group()
"""


class Step(NamedTuple):
    number: int
    ranks: int


def steps(output: str) -> list[Step]:
    found = re.findall(r"step (\d+) of (\d+) ranks, weight (\S+)\.$", output, re.MULTILINE)
    assert all(float(weight) == int(number) for number, _, weight in found), output
    return [Step(int(number), int(ranks)) for number, ranks, _ in found]


def numbers(output: str) -> list[int]:
    return [step.number for step in steps(output)]


def beginnings(output: str) -> list[int]:
    """The step count with which each rank began, each time."""
    return [int(count) for count in re.findall(r"begins at (\d+)", output)]
