"""What the ranks of test_job.py run."""

import dataclasses
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import instep
from resuming.trainee import Trainee


class Counter:
    """Each committed step adds the mean of the real batches to one weight."""

    def __init__(self, **options):
        self.rank = dist.get_rank()
        self.layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(self.layer.weight)
        self.model = torch.nn.parallel.DistributedDataParallel(self.layer)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.job = instep.Job({"model": self.model, "optimizer": self.optimizer}, **options)
        self.committed, self.lost = [], 0

    def run(self, data, before=lambda step, value: None, after=lambda step: None, undo=False):
        for value in self.job.batches(data):
            with self.job.step(undo=undo) as step:
                self.optimizer.zero_grad()
                step.record(value=value)
                loss = -self.model(torch.tensor([float(value)], dtype=torch.float64))
                if before(step, value) != "no backward":
                    loss.backward()
                    self.optimizer.step()
                if undo:
                    after(step)
            self.committed += [value] if step.committed and not step.filler else []
            self.lost += not step.committed
            if not undo:
                after(step)
        weight = round(self.layer.weight.item(), 6)
        return {"committed": self.committed, "lost": self.lost, "weight": weight}


def calm():
    counter = Counter()
    team, sent = counter.job._progress.link.team, []
    result = counter.run(range(12), after=lambda _: sent.append(team.messages))
    # A vote that another rank is slow to answer is followed by a question.
    return result | {"messages": min(later - earlier for earlier, later in itertools.pairwise(sent))}


def skips():
    counter = Counter()

    def fail(step, value):
        if (counter.rank, value) == (3, 1):
            raise torch.OutOfMemoryError("planted")
        if (counter.rank, value) == (0, 3):
            step.skip()
        return "no backward" if (counter.rank, value) == (2, 4) else None

    return counter.run(range(6), fail)


def drains_in_subgroups():
    """The hosts number these groups differently."""
    counter = Counter()
    groups = [dist.new_group(members) for members in ([0, 1], [1, 2], [0, 3])]

    def talk(step, value):
        if (counter.rank, value) == (2, 1):
            step.skip()
        dist.all_reduce(torch.ones(3), group=groups[1 if counter.rank in (1, 2) else 2])
        if counter.rank in (0, 2):
            (dist.send if counter.rank == 0 else dist.recv)(torch.ones(2), 2 - counter.rank)

    return counter.run(range(3), talk)


def undone():
    counter = Counter()

    def fail(step):
        dist.all_reduce(torch.ones(1))
        if counter.rank == 3 and counter.job.batch_index == 1:
            step.skip()

    return counter.run([4] * 3, after=fail, undo=True)


def uneven():
    counter = Counter()
    result = counter.run([[], [1, 2], [3, 4, 5], [5, 6, 7, 8]][counter.rank])
    return result | {"metrics": counter.job.metrics()}


def stop_by(ranks):
    counter = Counter(max_skips=0)

    def stop(_):
        if counter.rank in ranks and counter.job.step_count == 3:
            counter.job.stop()

    return counter.run(range(9), after=stop)


class Boastful(list):
    def __len__(self):
        return 9


def length_that_lies():
    counter = Counter(max_skips=0)
    return counter.run(Boastful([2] * (2 if counter.rank == 2 else 4)))


def alone():
    job = Counter().job
    rank = dist.get_rank()
    try:
        job.evaluate(lambda: 1 / (rank - 3))
    except ZeroDivisionError as error:
        notes = getattr(error, "__notes__", [])
    large = job.once(lambda: torch.arange(300_000))
    return {"each": job.evaluate(lambda: rank * 2), "sum": large.sum().item(), "notes": notes}


def steps(folder):
    results = {it.__name__: it() for it in (calm, skips, drains_in_subgroups, undone, uneven)}
    results |= {it.__name__: it() for it in (length_that_lies, alone)}
    results |= {"stop_by_one": stop_by([2]), "stop_by_all": stop_by(range(4))}
    torch.save(results, Path(folder, f"steps-{dist.get_rank()}"))


@dataclasses.dataclass
class Traveller(Trainee):
    """At a fault whose action is "wait", the test does something to the host."""

    after_block: bool = True  # which a rank that dies in its update never reaches

    def reach(self, place):
        fault = self.faults[self.attempt] if self.attempt < len(self.faults) else ()
        if fault == (self.rank, place, self.steps(), "wait"):
            print("at the fault", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.02)
        elif fault[3:] != ("wait",):
            super().reach(place)

    def step(self, indices, values):
        super().step(indices, values)
        if self.after_block:
            self.own["after"] = self.own.get("after", 0) + torch.rand(1).item()


def train(trainee, folder, name):
    """The first result of a name stays."""
    trainee.rank, trainee.loads = dist.get_rank(), []
    trainee.attempt = int(os.environ["_INSTEP_GENERATION"]) - 1
    result = trainee.train()
    if not (path := Path(folder, f"{name}-{trainee.rank}")).exists():
        torch.save(result[0] if isinstance(result, tuple) else result, path)
