"""The ranks of the benchmark of a Job across hosts. Arguments: RESULTS.json SECONDS.

The step has no collective of its own, so all its traffic and nearly all its time are the Job's.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from job_ranks import SECONDS_TO_SETTLE, NoUpdate

import instep

STEPS_IN_A_ROUND = 50
ROUNDS_A_SECOND = 100


def seconds_a_step(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_ROUND):
        run()
    return (time.perf_counter() - start) / STEPS_IN_A_ROUND


def measure(seconds: float) -> dict[str, float]:
    # The backend's own method is no operator, so the guard does not see it.
    gloo, number = dist.group.WORLD._get_backend(torch.device("cpu")), torch.zeros(1)
    optimizer, jobless = (NoUpdate([torch.zeros(1, requires_grad=True)], {}) for _ in range(2))
    job = instep.Job({"optimizer": optimizer})
    team, sent = job._progress.link.team, []
    batches = iter(job.batches(range(10**9)))

    def plain_step(its: NoUpdate = jobless) -> None:
        torch.rand(1)  # as dropout would, so that the random state must travel
        its.step()
        sent.append(team.messages)

    def job_step() -> None:
        next(batches)
        with job.step():
            plain_step(optimizer)

    seconds_a_step(job_step)
    time.sleep(SECONDS_TO_SETTLE if seconds else 0)
    added, collective, messages = [], [], []
    for _ in range(1 + int(seconds * ROUNDS_A_SECOND)):
        collective.append(seconds_a_step(lambda: gloo.allreduce([number]).wait()))
        sent.clear()
        with_job = seconds_a_step(job_step)
        messages += [later - earlier for earlier, later in itertools.pairwise(sent)]
        added.append(with_job - seconds_a_step(plain_step))
    batches.close()
    figures = {"added": added, "collective": collective, "messages": messages}
    return {name: statistics.median(values) for name, values in figures.items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    measured = measure(float(sys.argv[2]))
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(measured))
    dist.destroy_process_group()
