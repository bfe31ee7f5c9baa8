"""The script for the figures of starting. Arguments: RESULTS.json FIGURE."""

import json
import os
import signal
import socket
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

CALLS = {"mp.spawn": 1, "instep.spawn": 7}


def first_step() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step(model, optimizer)
    return model, optimizer


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()


def spawned(rank: int, port: int | None) -> None:
    if port is not None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
    first_step()
    dist.destroy_process_group()


def seconds_for_a_later_call(contender: str) -> float:
    def call() -> float:
        began = time.perf_counter()
        if contender == "mp.spawn":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            mp.spawn(spawned, (port,), 2)
        else:
            import instep

            instep.spawn(spawned, (None,), 2)
        return time.perf_counter() - began

    call()
    return statistics.median(call() for _ in range(CALLS[contender]))


def kill_and_recover(results: Path) -> None:
    model, optimizer = first_step()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        if dist.get_rank() == 0:
            results.write_text(json.dumps(time.time() - json.loads(results.read_text())))
        return
    time.sleep(3)  # a real job has run for a while, so its warm parent is ready
    dist.barrier()
    if dist.get_rank() == 1:
        results.write_text(json.dumps(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    step(model, optimizer)


def main(results: Path, figure: str) -> None:
    if figure in CALLS:
        results.write_text(json.dumps(seconds_for_a_later_call(figure)))
        return
    if figure == "restart":
        kill_and_recover(results)
    else:
        first_step()
        if dist.get_rank() == 0:
            results.write_text(json.dumps(time.time()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
