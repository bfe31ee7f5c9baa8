"""Loops as people write them. With a bad batch and uneven data, each must end as one process would."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import instep

from .parts import run_out_of_memory, same_bits, wrapped

BAD = 999
KEYS = ([1, 2, 3], [11, BAD, 12, 13, 14, 15])
COMMITTED = ([1, 11], [2, 12], [3, 13], [14], [15])
EPOCHS = 2


class Loop:
    """A language model with tied weights. Each subclass changes one habit."""

    ddp_options = ()

    def __init__(self):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7)).double()
        self.module[2].weight = self.module[0].weight
        self.model = self.wrap(wrapped(self.module, **dict(self.ddp_options)))
        self.optimizer = self.make_optimizer(self.module.parameters())
        self.scheduler = self.make_scheduler()
        self.average = AveragedModel(self.module, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    def wrap(self, model):
        return model

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.1)

    def make_scheduler(self):
        return schedules.OneCycleLR(self.optimizer, 0.1, total_steps=EPOCHS * len(COMMITTED))

    def schedule(self):
        self.scheduler.step()

    def loss(self, key):
        tokens = torch.randint(7, (6,), generator=torch.Generator().manual_seed(key))
        return nn.functional.cross_entropy(self.model(tokens[:-1]), tokens[1:])

    def backward(self, key):
        loss = self.loss(key)
        if key == BAD:
            raise torch.OutOfMemoryError  # a compiler would leave out an allocation that nothing uses
        loss.backward()

    def update(self):
        nn.utils.clip_grad_norm_(self.module.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.average.update_parameters(self.module)

    def step(self, job, key):
        with job.step():
            self.backward(key)
            self.update()

    def batches(self, job, keys):
        return job.batches(keys)

    def train(self, rank):
        job = instep.Job({name: vars(self)[name] for name in ("model", "optimizer", "scheduler", "average")})
        for _ in job.epochs(EPOCHS):
            for key in self.batches(job, KEYS[rank]):
                self.step(job, key)
                self.schedule()
        return self.result()

    def follow(self):
        self.model = self.module
        for keys in COMMITTED * EPOCHS:
            (sum(map(self.loss, keys)) / len(keys)).backward()
            Loop.update(self)
            self.schedule()
        return self.result()

    def result(self):
        return self.module.state_dict() | self.average.state_dict()


class Fused(Loop):
    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.1, fused=True)


class ForeachWithGroupsAndBucketViews(Loop):
    ddp_options = (("gradient_as_bucket_view", True), ("find_unused_parameters", True))

    def make_optimizer(self, parameters):
        groups = [{"params": [it], "weight_decay": 0.1 * (it.dim() - 1)} for it in parameters]
        return torch.optim.AdamW(groups, lr=0.1, foreach=True)


class WarmupThenCosineWithATensorRate(Loop):
    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=torch.tensor(0.1))

    def make_scheduler(self):
        warmup = schedules.LambdaLR(self.optimizer, lambda step: (step + 1) / 2)
        return schedules.SequentialLR(
            self.optimizer, [warmup, schedules.CosineAnnealingLR(self.optimizer, 9)], [2]
        )


class Plateau(Loop):
    def make_scheduler(self):
        return schedules.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=1)

    def schedule(self):
        self.scheduler.step(1)


class LoaderWithWorkers(Loop):
    def batches(self, job, keys):
        return job.batches(DataLoader(keys, batch_size=None, num_workers=1))


class ProgressBar(Loop):
    def batches(self, job, keys):
        from rich.progress import track

        return track(job.batches(keys), disable=True)


class ReportsInTheLoop(Loop):
    def schedule(self):
        super().schedule()
        if (job := vars(self).get("job")) and job.step_count % 2:
            job.metrics()
            job.once(torch.inference_mode()(self.loss), 5)
            job.evaluate(torch.no_grad()(self.loss), 5)

    def batches(self, job, keys):
        self.job = job
        return job.batches(keys)


class NoSyncByHand(Loop):
    def backward(self, key):
        with self.model.no_sync():
            (self.loss(key) / 2).backward()
            if key == BAD:
                run_out_of_memory()
        (self.loss(key) / 2).backward()


class StepInAContextManager(Loop):
    @contextlib.contextmanager
    def updating(self, job):
        with job.step():
            yield
            self.update()

    def step(self, job, key):
        with self.updating(job):
            self.backward(key)


class CatchesInTheBlock(Loop):
    def step(self, job, key):
        with job.step(), contextlib.suppress(RuntimeError):
            self.backward(key)
            self.update()


class CatchesInTheMiddleOfBackward(CatchesInTheBlock):
    def backward(self, key):
        with contextlib.ExitStack() as hooks:
            if key == BAD:
                hooks.enter_context(self.module[0].weight.register_hook(run_out_of_memory))
            self.loss(key).backward()


class BackwardBeforeTheBlock(Loop):
    def step(self, job, key):
        self.loss(key).backward()
        with job.step() as step:
            if key == BAD:
                step.skip()
            self.update()


class ClampsToNoEffectBeforeForward(Loop):
    def backward(self, key):
        with torch.no_grad():
            self.module[1].weight.clamp_(max=100)
        super().backward(key)


compiled = functools.partial(torch.compile, backend="aot_eager")


class Compiled(WarmupThenCosineWithATensorRate):
    ddp_options = (("bucket_cap_mb", 25),)  # the compiler refuses tiny buckets


class CompiledInPlace(Compiled):
    def wrap(self, model):
        self.module.compile(backend="aot_eager")
        return model


class CompiledWrapper(Compiled):
    def wrap(self, model):
        return compiled(model)


class CompiledOptimizer(Compiled):
    def train(self, rank):
        self.optimizer.step = compiled(self.optimizer.step)
        return super().train(rank)


class CompiledStep(Compiled):
    def train(self, rank):
        self.backward, self.update = compiled(self.backward), compiled(self.update)
        return super().train(rank)


QUICK = (
    *(Loop, Fused, ForeachWithGroupsAndBucketViews, WarmupThenCosineWithATensorRate, Plateau),
    *(LoaderWithWorkers, ProgressBar, ReportsInTheLoop, NoSyncByHand, StepInAContextManager),
    *(CatchesInTheBlock, CatchesInTheMiddleOfBackward, BackwardBeforeTheBlock, ClampsToNoEffectBeforeForward),
)
COMPILED = (CompiledInPlace, CompiledWrapper, CompiledOptimizer, CompiledStep)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("loop", [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in COMPILED)])
def test_loop_ends_as_one_process_would(ranks, loop):
    outcome = ranks(2, lambda rank: loop().train(rank))
    assert same_bits(*outcome.results)
    torch.testing.assert_close(outcome.results[0], loop().follow(), rtol=1e-5, atol=1e-5)
    assert [(skip["rank"], skip["batch"]) for skip in outcome.of("skip")] == [(1, 1)] * EPOCHS
    assert not outcome.of("warning")
