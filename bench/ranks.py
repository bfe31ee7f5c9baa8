"""The script that both torchrun and `instep run` start. It knows nothing of instep.

Arguments: RESULTS.json SECONDS FIGURE..., where a figure is `ddp`, `waiting` or `OPERATION:BYTES`.
"""

import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

# Each sum in place multiplies the data by the number of ranks, at most four. A batch starts at
# 2^-MAX_CALLS, so it meets no infinity or denormal.
MAX_CALLS = 100
BATCH_SECONDS = 0.02
MIN_BATCHES = 5


def slowest(seconds: float) -> float:
    tensor = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def median_seconds(call: Callable[[], object], seconds: float, reset: Callable[[], object]) -> float:
    """The time of one call: the median over batches, each as long as its slowest rank took."""

    def batch(calls: int) -> float:
        reset()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return slowest(time.perf_counter() - start)

    def batches(calls: int, seconds: float, at_least: int) -> list[float]:
        times: list[float] = []
        while sum(times) < seconds or len(times) < at_least:
            times.append(batch(calls))
        return times

    batch(3)  # touches the pages
    calls = min(max(int(BATCH_SECONDS / (batch(3) / 3)), 3), MAX_CALLS)
    batches(calls, seconds / 5, 0)
    return statistics.median(batches(calls, seconds, MIN_BATCHES)) / calls


def time_collective(operation: str, size: int, seconds: float) -> float:
    """`size` is the bytes of one rank's part."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    values = (torch.arange(size // 4) % 251 + 1) * 2.0**-MAX_CALLS
    part, whole = values * (rank + 1), values.repeat(ranks) * (rank + 1)
    total = values * sum(range(1, ranks + 1))
    call, output, expected = {
        "all_reduce": (lambda: dist.all_reduce(part), part, total),
        "broadcast": (lambda: dist.broadcast(part, 0), part, values),
        "all_gather": (
            lambda: dist.all_gather_into_tensor(whole, part),
            whole,
            torch.cat([values * (peer + 1) for peer in range(ranks)]),
        ),
        "reduce_scatter": (lambda: dist.reduce_scatter_tensor(part, whole), part, total),
    }[operation]
    call()
    if not torch.equal(output, expected):
        raise AssertionError(f"{operation} of {size} bytes gave a wrong result")
    return median_seconds(call, seconds, reset=lambda: part.copy_(values))


def time_ddp_step(seconds: float) -> float:
    torch.manual_seed(dist.get_rank())
    layers = [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    # The rate is too low to fit the batch, so the gradients never become denormal.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs, targets = torch.randn(2, 32, 256)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return median_seconds(step, seconds, reset=lambda: None)


def share_of_a_core_while_waiting() -> float:
    """CPU time of all of rank 0's threads, over the time that it waits for a peer one second late."""
    tensor = torch.zeros(1)
    dist.all_reduce(tensor)
    dist.barrier()
    if dist.get_rank() != 0:
        time.sleep(1)
    cpu, start = time.process_time(), time.perf_counter()
    dist.all_reduce(tensor)
    return (time.process_time() - cpu) / (time.perf_counter() - start)


def measure(figure: str, seconds: float) -> float:
    if figure == "ddp":
        return time_ddp_step(seconds)
    if figure == "waiting":
        return share_of_a_core_while_waiting()
    operation, size = figure.split(":")
    return time_collective(operation, int(size), seconds)


def main(results: str, seconds: str, *figures: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo")
    measured = {figure: measure(figure, float(seconds)) for figure in figures}
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps(measured))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
