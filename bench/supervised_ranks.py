"""The script for the figures of supervision. Arguments: RESULTS.json SECONDS FIGURE [PIPE PIPE]."""

import json
import os
import select
import sys
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

IDLE_SECONDS = 6  # long enough for instep to look at the idle ranks
CALLS_TO_FILL_THE_JOURNAL = 50_000
FURTHER_CALLS = 500_000
SECONDS_FOR_A_TURN = 300  # the first may wait for the guard to be compiled


def call_on_a_backend_that_does_nothing(seconds: float, own_turn: str, other_turn: str) -> dict[str, float]:
    """What is left is Python, the dispatcher and, under instep, the guard.

    The machine's speed drifts by more than the guard costs. So two launches take turns on one core, batch by
    batch, and pass a byte through two pipes to say whose turn it is.
    """

    def create(_store: dist.Store, rank: int, size: int, _timeout: object) -> FakeProcessGroup:
        return FakeProcessGroup._create_internal(rank, size, FakeProcessGroup.Options())

    dist.Backend.register_backend("nothing", create, devices=["cpu"])
    dist.init_process_group("nothing")
    tensor, calls = torch.ones(1), 200
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    timer, times = timeit.Timer(lambda: dist.all_reduce(tensor)), {}
    with open(own_turn, "r+b", buffering=0) as own, open(other_turn, "r+b", buffering=0) as other:
        for batch in range(int(5 + 1000 * seconds)):
            if not select.select([own], [], [], SECONDS_FOR_A_TURN)[0]:
                raise TimeoutError("the other launch did not take its turn")
            own.read(1)
            timer.timeit(calls // 4)  # fills the caches again
            times[f"batch {batch}"] = timer.timeit(calls) / calls
            other.write(b".")
    return times


def field_of(pid: int, file: str, name: str) -> int:
    lines = Path("/proc", str(pid), file).read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(name))


def supervisors_memory() -> int:
    """All that is resident in the supervisor, and the pages that its keeper does not share with it."""
    supervisor = os.getppid()
    keeper = field_of(supervisor, "status", "PPid:")
    return 1024 * (
        field_of(supervisor, "smaps_rollup", "Rss:") + field_of(keeper, "smaps_rollup", "Private_")
    )


def supervisor_while_ranks_rest() -> dict[str, float]:
    dist.init_process_group("gloo")
    dist.barrier()
    folder = Path("/proc", str(os.getppid()))

    def cpu() -> float:
        return sum(int(path.read_text().split()[0]) for path in folder.glob("task/*/schedstat")) / 1e9

    before = cpu()
    time.sleep(IDLE_SECONDS)
    return {"cpu": (cpu() - before) / IDLE_SECONDS, "memory": supervisors_memory()}


def growth_over_a_long_job() -> dict[str, float]:
    """The journals are mapped in the supervisor, so its size covers them and the judge's ledger."""
    dist.init_process_group("gloo")
    tensor, sizes = torch.zeros(1), []
    for calls in (CALLS_TO_FILL_THE_JOURNAL, FURTHER_CALLS):
        for _ in range(calls):
            dist.all_reduce(tensor)
        sizes.append(supervisors_memory())
    return {"growth": sizes[1] - sizes[0]}


def ddp_step_on_a_gpu(seconds: float) -> dict[str, float]:
    """A small transformer, so that the step is short and the guard's share of it is large."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    layers = [torch.nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs, steps = torch.randn(16, 128, 512, device=device), 20

    def batch_of_steps() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
        torch.cuda.synchronize()

    times = timeit.repeat(batch_of_steps, number=1, repeat=int(3 + 100 * seconds))
    dist.destroy_process_group()
    return {"step": min(times) / steps}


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


def mismatch_between_hosts(results: str) -> None:
    """The ranks of each host agree, so no host can prove it alone."""
    dist.init_process_group("gloo")
    dist.barrier()
    host = int(os.environ["GROUP_RANK"])
    if host == 1:
        time.sleep(0.1)
        if os.environ["LOCAL_RANK"] == "0":
            Path(results).write_text(json.dumps({"provable": time.time()}))
    dist.all_reduce(torch.ones(1 + host))


def main(results: str, seconds: str, figure: str, *pipes: str) -> None:
    if fault := {"mismatch": mismatch_and_carry_on, "mismatch_of_hosts": mismatch_between_hosts}.get(figure):
        fault(results)
        return
    measured = {
        "idle": supervisor_while_ranks_rest,
        "growth": growth_over_a_long_job,
        "call": lambda: call_on_a_backend_that_does_nothing(float(seconds), *pipes),
        "step": lambda: ddp_step_on_a_gpu(float(seconds)),
    }[figure]()
    if os.environ["RANK"] == "0":
        Path(results).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
