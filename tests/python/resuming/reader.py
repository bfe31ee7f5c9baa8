"""A job that writes down each batch it is done with, and can be left at any step and launched again."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils import data

import instep


class tqdm:  # a progress bar is known by this name
    def __init__(self, iterable):
        self.iterable = iterable

    def __len__(self):
        return len(self.iterable)

    def __iter__(self):
        yield from self.iterable


@dataclass
class Numbers(data.Dataset):
    length: int
    broken: tuple = ()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("planted")
        return index


@dataclass
class Reader:
    samples: int = 50
    batch: int = 3
    epochs: int | None = 2  # None for one loop outside `job.epochs`
    stock_sampler: bool = False
    stock_loader: bool = True
    shuffle: bool = True
    options: dict = field(default_factory=dict)  # of the loader
    accumulate: int | None = None
    bad: tuple = ()  # samples whose step is skipped
    broken: tuple = ()  # samples that the loader leaves out
    bar: bool = False
    in_state: str = ""  # "loader" or "sampler"

    def make_loader(self):
        dataset = Numbers(self.samples, self.broken)
        kind = data.DistributedSampler if self.stock_sampler else instep.Sampler
        sampler = kind(dataset, shuffle=self.shuffle, seed=5)
        if self.stock_loader:
            return data.DataLoader(dataset, self.batch, sampler=sampler, **self.options)
        return instep.DataLoader(dataset, self.batch, sampler=sampler, on_error="skip", **self.options)

    def train(self, folder: Path, leave_after=None):
        """Returns the epoch, the step count (None for a skip) and the samples of each iteration."""
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), self.make_loader()
        state = {"model": model, "optimizer": optimizer}
        if self.in_state:
            state["data"] = loader if self.in_state == "loader" else loader.sampler
        job = instep.Job(state, name="reader", checkpoint_dir=folder, max_skips=99)
        notes, left = [], leave_after
        for epoch in job.epochs(self.epochs) if self.epochs else [0]:
            for item in job.batches(tqdm(loader) if self.bar else loader, accumulate=self.accumulate):
                if left == 0:
                    job.save("left")
                    return notes
                left = left and left - 1
                if done := self.step(job, model, optimizer, item):
                    notes.append((epoch, *done))
        job.save("left")
        return notes

    def step(self, job, model, optimizer, item):
        seen, skipped = [], False
        with job.step() as step:
            optimizer.zero_grad()
            for batch in item if self.accumulate else [item]:
                seen += batch.tolist()
                model(batch[:, None] / self.samples).mean().backward()
            if skipped := not step.filler and not set(seen).isdisjoint(self.bad):
                step.skip("planted")
            optimizer.step()
        if step.committed or skipped:
            return job.step_count if step.committed else None, [] if step.filler else seen
        return None
