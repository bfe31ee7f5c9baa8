"""Runs under `instep watch`, and forks the ranks of one world for each request."""

import multiprocessing
import sys
import time
from multiprocessing.connection import Listener
from pathlib import Path

import cloudpickle
import pytest  # noqa: F401 (most bodies would import it, in every rank)
import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed as dist

from instep import Job  # noqa: F401 (likewise)
from instep.job._team import tell


def run_rank(folder, backend, rank, size, request):
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    result = cloudpickle.loads(request)(rank)
    Path(folder, f"result{rank}").write_bytes(cloudpickle.dumps(result))
    dist.destroy_process_group()


def run_world(folder, backend, size, request, seconds):
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(folder, backend, rank, size, request)) for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    hung = [rank for rank in ranks if rank.is_alive()]
    for rank in hung:
        rank.kill()
        rank.join()
    return bool(hung), [rank.exitcode for rank in ranks]


def main(address, backend):
    if backend == "nccl_like":
        import nccl_like  # noqa: F401
    torch.set_num_threads(1)
    with Listener(f"\0{address}") as listener:
        print("listening", flush=True)
        with listener.accept() as tests:
            while request := tests.recv():
                outcome = run_world(request[0], backend, *request[1:])
                # Events keep their order, so those of the world are on disk once this one is.
                tell("over", "over", folder=request[0])
                tests.send(outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
