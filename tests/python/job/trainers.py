"""Many kinds of training step, each with places at which it can be made to fail, and a reference for each."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import instep

from .parts import batch_of, run_out_of_memory, wrapped

PLACES = ("before", "in_forward", "after_forward", "in_backward", "after_backward", "skip", "leave")
KINDS = (
    *(
        "plain",
        "batch_norm",
        "find_unused",
        "bucket_view",
        "static_graph",
        "checkpoint",
        "comm_hook",
        "sparse",
    ),
    *("two_models", "scaler", "closure", "own_collectives", "accumulate", "undo"),
)
ACCUMULATE = 2


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4) if kind in ("batch_norm", "undo", "accumulate") else nn.Identity()
        self.branch = nn.Linear(4, 4) if kind in ("find_unused", "static_graph") else None
        self.table = nn.Embedding(5, 4, sparse=True) if kind == "sparse" else None

    def forward(self, key, place):
        hidden = self.norm(self.first(batch_of(key, dtype=self.first.weight.dtype)))
        if self.kind == "find_unused" and key % 3 == 0:
            hidden = self.branch(hidden)
        if self.table:
            hidden = hidden + self.table(torch.tensor([key % 5]))
        if place == "in_forward":
            run_out_of_memory()
        if place == "in_backward":
            hidden.register_hook(run_out_of_memory)
        if self.kind == "checkpoint":
            return checkpoint(self.last, hidden.tanh(), use_reentrant=key % 2 == 0)
        return self.last(hidden.tanh())


class Trainer:
    """A batch is a key and the place at which it fails, if any."""

    def __init__(self, kind):
        self.kind = kind
        torch.manual_seed(0)
        dtype = torch.float32 if kind == "scaler" else torch.float64
        self.modules = nn.ModuleList(
            Network(kind).to(dtype) for _ in range(2 if kind in ("two_models", "undo") else 1)
        )
        options = {
            "find_unused": {"find_unused_parameters": True},
            "bucket_view": {"gradient_as_bucket_view": True},
            "static_graph": {"static_graph": True},
        }
        self.models = [wrapped(module, **options.get(kind, {})) for module in self.modules]
        if kind in ("comm_hook", "static_graph") and dist.is_initialized():
            self.models[0].register_comm_hook(None, allreduce_hook)
        settings = {} if kind == "sparse" else {"momentum": 0.9, "weight_decay": 0.01}
        self.optimizers = [
            torch.optim.SGD(module.parameters(), lr=0.05, **settings) for module in self.modules
        ]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=kind == "scaler")

    def run(self, batches):
        """Returns the keys that this rank has trained on in each committed step."""
        state = {f"model{number}": model for number, model in enumerate(self.models)}
        state |= {f"optimizer{number}": optimizer for number, optimizer in enumerate(self.optimizers)}
        job = instep.Job(state | {"scheduler": self.scheduler, "scaler": self.scaler}, max_skips=100)
        steps = []
        for batch in job.batches(batches, accumulate=ACCUMULATE if self.kind == "accumulate" else None):
            batch = batch if self.kind == "accumulate" else [batch]
            with job.step(undo=self.kind == "undo") as step:
                self._step(step, batch)
            self.scheduler.step()
            if step.committed:
                steps.append([] if step.filler else [key for key, _ in batch])
        assert job.step_count == len(steps)
        return steps

    def follow(self, steps):
        """In one process, with no Job. Each step has the keys of each rank that had data."""
        for ranks in steps:
            for models, optimizers in self._phases():
                for optimizer in optimizers:
                    optimizer.zero_grad()
                for number, keys in enumerate(ranks):
                    with self._keeping_buffers() if number else contextlib.nullcontext():
                        for key in keys:
                            (self._loss(models, key, None) / len(keys) / len(ranks)).backward()
                self._clip(models)
                for optimizer in optimizers:
                    optimizer.step()
            self.scheduler.step()

    def parameters(self):
        return {name: value.detach().clone() for name, value in self.modules.named_parameters()}

    def buffers(self):
        return {name: value.clone() for name, value in self.modules.named_buffers()}

    def _phases(self):
        if self.kind == "undo":
            return [
                ([model], [optimizer]) for model, optimizer in zip(self.models, self.optimizers, strict=True)
            ]
        return [(self.models, self.optimizers)]

    def _step(self, step, batch):
        phases = self._phases()
        for number, (models, optimizers) in enumerate(phases, 1):
            # A failure in the last phase has an update to take back.
            places = {place for _, place in batch} if number == len(phases) else set()
            # Rank 0 never leaves, even with a borrowed batch: if every rank does, nothing is lost.
            if "leave" in places and dist.get_rank() != 0:
                return

            def backward(models=models, optimizers=optimizers, places=places):
                self._backward(step, batch, models, optimizers, places)

            if self.kind == "closure":
                optimizers[0].step(backward)
                continue
            backward()
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()

    def _backward(self, step, batch, models, optimizers, places):
        if "before" in places:
            run_out_of_memory()
        for optimizer in optimizers:
            optimizer.zero_grad()
        for key, place in batch:
            loss = self._loss(models, key, place if places else None) / len(batch)
            if place == "after_forward" and places:
                run_out_of_memory()
            if self.kind == "own_collectives":
                gathered = [None] * dist.get_world_size()
                dist.all_gather_object(gathered, key)
                assert all(isinstance(other, int) for other in gathered)
            self.scaler.scale(loss).backward()
        if self.kind == "own_collectives":
            count = torch.ones(1)
            dist.all_reduce(count)
        if self.kind == "scaler":
            self.scaler.unscale_(optimizers[0])
        self._clip(models)
        if "after_backward" in places:
            run_out_of_memory()
        if "skip" in places:
            step.skip("planted")

    def _loss(self, models, key, place):
        # Backward runs through the models in reverse, so a failure in the first follows calls of the last.
        places = [
            place if (model is models[0]) == (place == "in_backward") or len(models) == 1 else None
            for model in models
        ]
        return sum((model(key, own) - 1).square().mean() for model, own in zip(models, places, strict=True))

    def _clip(self, models):
        if self.kind != "sparse":
            nn.utils.clip_grad_norm_([it for model in models for it in model.parameters()], 1.5)

    @contextlib.contextmanager
    def _keeping_buffers(self):
        before = self.buffers()
        yield
        for name, buffer in self.modules.named_buffers():
            buffer.copy_(before[name])
