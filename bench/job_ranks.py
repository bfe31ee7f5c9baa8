"""The ranks of the Job's benchmark.

Arguments: RESULTS.json SECONDS FIGURE, where the figure is `added:MODEL` or `lost:MODEL`.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from ranks import slowest
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import instep

WIDTH = {"small": 256, "norms": 16, "many": 4, "mid": 500}
LAYERS: dict[str, Callable[[int], list[nn.Module]]] = {
    "small": lambda width: [nn.Linear(width, width) for _ in range(3)],
    "norms": lambda width: [nn.BatchNorm1d(width) for _ in range(50)],
    "many": lambda width: [nn.Linear(width, width) for _ in range(2000)],
    "mid": lambda width: [nn.Linear(width, width) for _ in range(100)],
}
WARM_UP = 5  # the first steps check every parameter
# Other work on the machine only adds time, so the fastest of many short rounds counts.
ROUNDS, STEPS_IN_A_ROUND = 200, 10
# A Job starts the warm parent, whose imports take a core from the ranks for a few seconds.
SECONDS_TO_SETTLE = 7
# What is subtracted must not be timed in one of the machine's slow spells.
SECONDS_FOR_A_PEER = 2


class NoUpdate(torch.optim.Optimizer):
    """A Job treats it as any optimizer."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def model_named(name: str) -> DDP:
    return DDP(nn.Sequential(*LAYERS[name](WIDTH[name])))


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def added_to_a_step(name: str, seconds: float) -> dict[str, float]:
    """A whole step varies by more than a Job adds. So this one keeps only what a Job hooks into.

    That is the start of DDP's forward pass, here with no buffers to send, and the optimizer's call.
    """
    model = model_named(name)
    model.module.forward = lambda inputs: inputs
    model.broadcast_buffers = False
    optimizer = NoUpdate(model.parameters(), {"lr": 0.1})
    batch = (torch.randn(32, WIDTH[name]), torch.zeros(32))
    buffers = list(model.buffers())
    copies = [buffer.clone() for buffer in buffers]

    def work() -> None:
        model(batch)
        optimizer.step()

    def copy() -> None:
        random.getstate(), numpy.random.get_state(legacy=False), torch.get_rng_state()
        if buffers:
            torch._foreach_copy_(copies, buffers)

    def least(action: Callable[[], object]) -> float:
        rounds, until = [], time.perf_counter() + SECONDS_FOR_A_PEER
        while time.perf_counter() < until:
            rounds.append(seconds_of(lambda: [action() for _ in range(STEPS_IN_A_ROUND)]))
        return min(rounds)

    # Before the Job is made, since its hooks stay.
    plain = least(work) / STEPS_IN_A_ROUND
    job, marks = instep.Job({"model": model, "optimizer": optimizer}), []
    for _ in job.batches(iter(lambda: batch, None)):
        with job.step():
            work()
        if job.step_count % STEPS_IN_A_ROUND == WARM_UP:
            marks.append(time.perf_counter())
            if len(marks) > ROUNDS and marks[-1] - marks[0] > seconds + SECONDS_TO_SETTLE:
                job.stop()
    in_job, copied = min(numpy.diff(marks)) / STEPS_IN_A_ROUND, least(copy) / STEPS_IN_A_ROUND
    return {f"added:{name}": slowest(in_job - plain - copied), f"copy:{name}": copied}


def lost_step(name: str, seconds: float) -> dict[str, float]:
    """A lost step and the three after it, in which DDP reorders its buckets, against four committed steps.

    Rank 1 fails after its backward pass, so the lost step has done all the work but the update.
    """
    model = model_named(name)
    optimizer = NoUpdate(model.parameters(), {"lr": 0.1})
    inputs = torch.randn(8, WIDTH[name])
    job, marks = instep.Job({"model": model, "optimizer": optimizer}), []
    for attempt, _ in enumerate(job.batches(range(10**9)), -WARM_UP):
        if attempt >= 0 and attempt % 4 == 0:
            marks.append(time.perf_counter())
            if len(marks) > 10 and marks[-1] - marks[0] > seconds + SECONDS_TO_SETTLE:
                job.stop()
        with job.step():
            optimizer.zero_grad()
            model(inputs).sum().backward()
            if attempt >= 0 and attempt % 8 == 4 and dist.get_rank() == 1:
                raise torch.OutOfMemoryError
            optimizer.step()
    spans = numpy.diff(marks)
    return {f"lost:{name}": slowest(min(spans[1::2]) - min(spans[::2]))}


def main(results: str, seconds: str, figure: str) -> None:
    dist.init_process_group("gloo")
    kind, name = figure.split(":")
    measured = {"added": added_to_a_step, "lost": lost_step}[kind](name, float(seconds))
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps(measured))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
