"""The script for the figures of supervision. Arguments: RESULTS.json SECONDS FIGURE."""

import json
import os
import sys
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

IDLE_SECONDS = 3


def call_on_a_backend_that_does_nothing(seconds: float) -> dict[str, float]:
    """What is left is Python, the dispatcher and, under instep, the guard."""

    def create(_store: dist.Store, rank: int, size: int, _timeout: object) -> FakeProcessGroup:
        return FakeProcessGroup._create_internal(rank, size, FakeProcessGroup.Options())

    dist.Backend.register_backend("nothing", create, devices=["cpu"])
    dist.init_process_group("nothing")
    tensor, calls = torch.ones(1), 200
    times = timeit.repeat(lambda: dist.all_reduce(tensor), number=calls, repeat=int(5 + 3000 * seconds))
    # The figure is a small difference between two launches, and only the best batches are steady enough.
    return {"call": min(times) / calls}


def supervisor_while_ranks_rest() -> dict[str, float]:
    dist.init_process_group("gloo")
    dist.barrier()
    folder = Path("/proc", str(os.getppid()))

    def cpu() -> float:
        return sum(int(path.read_text().split()[0]) for path in folder.glob("task/*/schedstat")) / 1e9

    before = cpu()
    time.sleep(IDLE_SECONDS)
    resident = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {"cpu": (cpu() - before) / IDLE_SECONDS, "memory": resident}


def mismatch_and_carry_on(results: str) -> None:
    """Rank 1 swallows the error, so that instep has to stop it."""
    dist.init_process_group("gloo")
    dist.barrier()
    try:
        if dist.get_rank() == 1:
            time.sleep(0.1)
            Path(results).write_text(json.dumps({"provable": time.time()}))
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    except dist.DistBackendError:
        time.sleep(60 * dist.get_rank())


def main(results: str, seconds: str, figure: str) -> None:
    if figure == "mismatch":
        mismatch_and_carry_on(results)
        return
    idle = figure == "idle"
    measured = supervisor_while_ranks_rest() if idle else call_on_a_backend_that_does_nothing(float(seconds))
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
