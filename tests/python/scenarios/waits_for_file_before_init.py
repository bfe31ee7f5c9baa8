"""Rank 1 will not join until a file exists that rank 0 writes only after joining. Two ranks."""

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
settings = Path(tempfile.gettempdir()) / f"settings-{os.getppid()}-{os.environ['MASTER_PORT']}.txt"

if rank != 0:
    while not settings.exists(): time.sleep(0.2)  # rank 1 stalls here  # noqa: E701  # fmt: skip

dist.init_process_group("gloo")  # rank 0 waits here
if rank == 0:
    settings.write_text("width=8")
dist.all_reduce(torch.ones(8))

print("done")
dist.destroy_process_group()
