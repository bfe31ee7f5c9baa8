"""The trainee, with its state sharded in one of several ways."""

from dataclasses import dataclass

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import instep

from .trainee import Trainee


class Average:
    """Small, no module, and empty until the first step."""

    def __init__(self):
        self.values = []

    def update(self, parameters):
        now = [it.detach().clone() for it in parameters]
        self.values = [old.lerp(new, 0.1) for old, new in zip(self.values or now, now, strict=True)]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, saved):
        self.values = saved["values"]


def network(width=7):
    # Widths of 7 and 1 give uneven and empty shards.
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def local_parts(value):
    if isinstance(value, dict):
        return {key: local_parts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(local_parts, value))
    local = value.to_local() if isinstance(value, DTensor) else value
    return local.to("cpu", copy=True) if isinstance(local, torch.Tensor) else local


@dataclass
class Sharded(Trainee):
    kind: str = "fsdp"
    width: int = 7
    saves_at: tuple = ()  # step counts; each such checkpoint is waited for
    breaks_at: int | None = None

    def reach(self, place):
        if self.attempt < len(self.faults) and self.faults[self.attempt] == (
            self.rank,
            place,
            self.steps(),
            "oom",
        ):
            raise torch.OutOfMemoryError("planted")
        super().reach(place)

    def shard(self, module):
        size = dist.get_world_size()
        if self.kind == "zero":
            return nn.parallel.DistributedDataParallel(module)
        shape = (size,) if self.kind in ("fsdp", "tensor") else (2, size // 2)
        mesh = dist.init_device_mesh(
            self.device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :]
        )
        if "tensor" in self.kind:
            parallelize_module(module, mesh["inner"], {"4": ColwiseParallel(), "6": RowwiseParallel()})
        if self.kind != "tensor":
            mesh = mesh["outer"] if "tensor" in self.kind else mesh
            fully_shard(module[0], mesh=mesh)
            fully_shard(module, mesh=mesh)
        return module

    def build(self):
        torch.manual_seed(0)
        module = network(self.width)
        if "tensor" in self.kind:
            module.extend([nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)])
        module[2].register_forward_hook(lambda *_: self.reach("forward"))
        self.model = self.shard(module.to(self.device))
        # The ranks of a tensor-parallel group must see the same data.
        self.stream = {"tensor": 0, "fsdp+tensor": self.rank // 2}.get(self.kind, self.rank)
        torch.manual_seed(self.stream)
        numpy.random.seed(self.stream)
        parameters = list(module.parameters())
        groups = [{"params": parameters[:2], "weight_decay": 0.1}, {"params": parameters[2:]}]
        if self.kind == "zero":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
        else:
            self.optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
        self.optimizer.register_step_post_hook(lambda *_: self.reach("optimizer"))
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.average, self.own = Average(), {"trained": []}
        return {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "average", "own")}

    def train(self):
        state = self.build()
        self.running = job = instep.Job(state, **self.job)
        data = torch.randn(12, 4, generator=torch.Generator().manual_seed(self.stream))
        loader = torch.utils.data.DataLoader(list(enumerate(data)), 3, shuffle=True)
        for _ in range(self.epochs) if self.counts_epochs_itself else job.epochs(self.epochs):
            for indices, values in job.batches(loader):
                self.step(indices, values.to(self.device))
                if job.step_count == self.breaks_at:
                    return None
            with torch.no_grad():  # FSDP is left with gathered parameters
                self.model.eval()(torch.ones(2, 4, device=self.device))
            self.model.train()
            self.reach("tail")
        self.reach("end")
        state["optimizer"] = getattr(self.optimizer, "optim", self.optimizer)
        saved = {name: it if isinstance(it, dict) else it.state_dict() for name, it in state.items()}
        draws = torch.rand(1).item(), numpy.random.randn()
        return local_parts(saved) | {"draws": draws, "steps": job.step_count, "metrics": job.metrics()}

    def step(self, indices, values):
        job = self.running
        with job.step() as step:
            self.optimizer.zero_grad()
            loss = (self.model(values) - numpy.random.randn()).square().mean()
            loss.backward()
            step.record(loss=loss)
            self.own["trained"] += indices.tolist()
            self.optimizer.step()
            # A plain tensor among the shards must return to its device. Stored checkpoints have none.
            plain = [] if self.device.type == "cpu" else [torch.ones(2, device=self.device)]
            self.average.update([*self.model.parameters(), *plain])
        self.schedule.step()
        if job.step_count in self.saves_at:
            job.save("named")
