"""Forks two ranks for each program in turn, so that all cost one import of torch.

Arguments: PROGRAM PORT PROGRAM PORT...
"""

import multiprocessing
import os
import runpy
import sys

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401


def run_rank(program, port, rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2")
    os.chdir(os.path.dirname(program))
    runpy.run_path(program, run_name="__main__")


fork = multiprocessing.get_context("fork")
for program, port in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    ranks = [fork.Process(target=run_rank, args=(program, port, rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
