"""A job with everything that must survive a restart, and named places at which it can be made to fail."""

import os
import random
import signal
import time
from dataclasses import dataclass, field

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import devices
import instep


class Samples(torch.utils.data.Dataset):
    def __init__(self, first, count, on_load):
        self.first, self.count, self.on_load = first, count, on_load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.on_load(self.first + index)
        values = torch.randn(4, generator=torch.Generator().manual_seed(self.first + index))
        # Stock workers draw other numbers after a resumption.
        noise = 0 if torch.utils.data.get_worker_info() else torch.rand(4) * random.random()
        return self.first + index, values + noise


@dataclass
class Trainee:
    """`faults` has one for each attempt: a rank, a place, the committed steps there, and what happens."""

    faults: list = field(default_factory=list)
    epochs: int = 3
    uneven: int = 0  # each rank has this many batches more than the one before; negative for fewer
    loader: dict = field(default_factory=dict)
    job: dict = field(default_factory=dict)
    undo: bool = False
    averages: bool = True  # a rank that dies in the last update takes the average's buffers from its donor
    own_generator: bool = False
    counts_epochs_itself: bool = False
    stop_at: int | None = None
    backend: str = "gloo"
    seconds_a_step: float = 0

    device = torch.device("cpu")  # for a test that starts the group itself

    def __call__(self, rank=None):
        self.device = devices.prepare(self.backend, int(os.environ["RANK"]))
        dist.init_process_group(self.backend)
        self.rank, self.loads = dist.get_rank(), []
        self.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        result = self.train()
        dist.destroy_process_group()
        return result

    def reach(self, place):
        if self.attempt < len(self.faults):
            rank, wanted, step, action = self.faults[self.attempt]
            if rank in (self.rank, "all") and place == wanted and step in (None, self.steps()):
                if action == "raise":
                    raise ValueError(f"planted in {place}")
                if action == "hang":
                    time.sleep(1000)
                os.kill(os.getpid(), signal.Signals[action])

    def steps(self):
        return self.running.step_count if hasattr(self, "running") else None

    def on_load(self, index):
        self.loads.append(index)
        if not torch.utils.data.get_worker_info():
            self.reach("load")

    def build(self):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        module.to(self.device)
        module[2].register_forward_hook(lambda *_: self.reach("forward"))
        module[0].weight.register_hook(lambda _: self.reach("backward"))
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(self.rank)
        self.model = nn.parallel.DistributedDataParallel(module)
        self.average = torch.optim.swa_utils.AveragedModel(module)
        self.optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
        self.optimizer.register_step_post_hook(lambda *_: self.reach("optimizer"))
        self.each_step = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.each_epoch = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.scaler = torch.amp.GradScaler(self.device.type, growth_interval=3)
        self.own, self.alike = {"trained": []}, {"tokens": 0, "scores": []}
        names = ("model", "average", "optimizer", "each_step", "each_epoch", "scaler", "own", "alike")
        return {name: getattr(self, name) for name in names}

    def train(self):
        state = self.build()
        self.reach("start")
        self.running = job = instep.Job(state, **self.job)
        self.reach("restored")
        last = dist.get_world_size() - 1
        batches = 4 + (self.uneven * self.rank if self.uneven > 0 else self.uneven * (self.rank - last))
        generator = torch.Generator().manual_seed(self.rank) if self.own_generator else None
        samples = Samples(1000 * self.rank, 3 * batches - 1, self.on_load)
        loader = DataLoader(samples, 3, shuffle=True, generator=generator, **self.loader)
        for _ in range(self.epochs) if self.counts_epochs_itself else job.epochs(self.epochs):
            self.reach("epoch")
            for indices, values in job.batches(loader):
                self.step(indices, values.to(self.device))
            self.each_epoch.step()
            self.alike["scores"].append(job.once(self.validate))
            self.reach("tail")
        self.reach("end")
        saved = {name: it if isinstance(it, dict) else it.state_dict() for name, it in state.items()}
        draws = (
            torch.rand(1).item(),
            torch.rand(1, device=self.device).item(),
            random.random(),
            numpy.random.randn(),
        )
        return (
            {
                "state": tree_map_only(torch.Tensor, torch.Tensor.cpu, saved),
                "draws": draws,
                "steps": job.step_count,
                "metrics": job.metrics(),
            },
            job.id,
            self.loads,
        )

    def step(self, indices, values):
        job = self.running
        with job.step(undo=self.undo) as step:
            time.sleep(self.seconds_a_step)
            self.optimizer.zero_grad()
            loss = (self.model(values) - numpy.random.randn()).square().mean()
            self.scaler.scale(loss).backward()
            step.record(loss=loss)
            self.own["trained"] += [] if step.filler else indices.tolist()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.averages:
                self.average.update_parameters(self.model.module)
            self.alike["tokens"] += 1
        self.reach("after_step")
        self.each_step.step()
        if job.step_count == self.stop_at and self.rank == 0:
            job.stop()

    def validate(self):
        self.reach("validation")
        return self.model.eval()(torch.ones(2, 4, device=self.device)).sum().item()


def differences(first, second, place=""):
    """Where two results are not the same, bit for bit."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [found for key in first for found in differences(first[key], second[key], f"{place}/{key}")]
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        pairs = enumerate(zip(first, second, strict=True))
        return [found for index, pair in pairs for found in differences(*pair, f"{place}/{index}")]
    same = torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second
    return [] if same else [place]
