"""The ranks of the recovery benchmark. Arguments: RESULTS.json SECONDS MIB_OF_STATE.

Rank 1 kills itself once in each attempt. The first restart may wait for the warm parent, and is left out.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from job_ranks import seconds_of
from torch import nn

import instep

KILLS = 4


def main(results: str, _seconds: str, mib: str) -> None:
    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    folder = Path(results).parent
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))))
    optimizer = torch.optim.Adam(model.parameters())
    # It is restored as any parameters are, but costs no time to make or to train.
    ballast = nn.ParameterList(nn.Parameter(torch.empty(2**22), False) for _ in range(int(mib) // 16))
    times = {"recoveries": []}
    state = {"model": model, "optimizer": optimizer, "ballast": ballast, "times": times}
    job = instep.Job(state, checkpoint_dir=folder)
    if not job.resumed:
        for parameter in ballast:
            parameter.fill_(1)
    for index in job.batches(range(10 * KILLS + 2)):
        with job.step():
            if rank == 1 and attempt < KILLS and index == 10 * attempt + 9:
                (folder / "killed").write_text(str(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(torch.randn(32, 256)).sum().backward()
            optimizer.step()
        if index == 10 * attempt - 1:
            times["recoveries"].append(time.monotonic() - float((folder / "killed").read_text()))
        if index == 10 * KILLS:
            copy = seconds_of(lambda: [parameter.clone() for parameter in ballast]) if rank == 0 else 0
            pause = seconds_of(job.save)
    if rank == 0:
        figures = {"recovery": statistics.median(times["recoveries"][1:]), "pause": pause / copy}
        Path(results).write_text(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
