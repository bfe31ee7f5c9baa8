"""What the two frameworks' training scripts share. Each takes one argument, its options as JSON."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

import devices


class Trainee:
    def __init__(self):
        self.options = json.loads(sys.argv[-1])
        self.out = Path(self.options["out"])
        self.out.mkdir(exist_ok=True)

    def run(self, train):
        """A launch is dear, so the first attempt also makes the `calm` run, with no callback and no fault."""
        options, out = self.options, self.out
        if self.get("calm") and not (out.parent / "calm/result-0").exists():
            self.options, self.out = options | {"resilient": None, "faults": []}, out.parent / "calm"
            self.out.mkdir(exist_ok=True)
            train()
            self.options, self.out = options, out
        if self.get("after another"):
            self.options, self.out = options | {"faults": []}, out.parent / "earlier"
            self.out.mkdir(exist_ok=True)
            train()
            self.options, self.out = options, out
        train()

    @property
    def rank(self):
        return dist.get_rank() if dist.is_initialized() else 0

    def get(self, name, default=None):
        return self.options.get(name, default)

    def seed_by_rank(self):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(100 + self.rank)

    def at(self, place, step):
        """Each of `faults` is [place, step, rank or None for all, what], and comes once."""
        for number, (its_place, its_step, rank, what) in enumerate(self.get("faults", ())):
            done = self.out / f"fault-{number}-{self.rank}"
            if (its_place, its_step) == (place, step) and rank in (None, self.rank) and not done.exists():
                done.touch()
                if what == "raise":
                    raise RuntimeError("planted")
                if what == "outrun":
                    devices.outrun_and_kill(1, self.rank)
                elif what == "pause":
                    print("paused", flush=True)
                    while not (self.out / "go").exists():
                        time.sleep(0.02)
                else:
                    os.kill(os.getpid(), getattr(signal, what))

    def in_backward(self, tensor, step):
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self.at("backward", step))

    def note_batch(self, step, indices):
        with (self.out / f"batches-{self.rank}").open("a") as file:
            print(json.dumps([step, indices.tolist()]), file=file)

    def finish(self, **result):
        result["random"] = [torch.rand(1).item(), random.random(), numpy.random.rand()]
        torch.save(result, self.out / f"result-{self.rank}")


def noise():
    """From each global generator."""
    return (torch.rand(()) + random.random() + numpy.random.rand()) / 100


def network(width=8):
    layers = [torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2)]
    return torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, 1))


def samples(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [{"index": index, "inputs": row, "labels": row.sum(0, True)} for index, row in enumerate(inputs)]


def scaler():
    """Its scale soon overflows, so that some updates are left out."""
    return torch.amp.GradScaler(
        "cpu", init_scale=2.0**100, growth_factor=2.0**20, backoff_factor=2.0**-30, growth_interval=2
    )
