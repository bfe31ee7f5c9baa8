"""Jobs whose tensors are not in host memory: on the pretend GPU, and on a real one where there is one."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import devices
import instep

from .sharded_trainee import Sharded
from .test_hand_over import check_same_as_calm, kills
from .trainee import Trainee, differences

pytestmark = pytest.mark.usefixtures("nccl_like")


@pytest.fixture(params=["nccl_like_gpu", "nccl"])
def backend(request):
    devices.require(request.param)
    return request.param


def start(backend, rank, *layers):
    device = devices.prepare(backend, rank)
    dist.init_process_group(backend)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), *layers).to(device))
    return device, model, torch.optim.Adam(model.parameters(), lr=0.1)


def die_at(job, step):
    if (job.step_count, job.resumed) == (step, False):
        devices.outrun_and_kill(1, dist.get_rank())


def check_kill_changes_nothing(launch, body, step):
    calm, disturbed = (launch(lambda rank, it=it: body(rank, it)) for it in (None, step))
    assert calm.results and disturbed.results == calm.results, (calm.verdict, disturbed.verdict)
    assert len(disturbed.events("restarting")) == 1 and not disturbed.events("steps_lost")


@pytest.mark.parametrize(
    "options",
    [
        {"uneven": -2},
        *(pytest.param(it, marks=pytest.mark.slow) for it in ({}, {"uneven": 2}, {"undo": True})),
    ],
    ids=str,
)
def test_kills_lose_nothing(launch, backend, options):
    faults = kills((1, "backward", 1), (0, "optimizer", 3), (1, "forward", 5), (0, "tail", None))
    check_same_as_calm(launch, Trainee(faults, epochs=2, backend=backend, **options))


@pytest.mark.slow
def test_checkpoint_resumes_with_another_number_of_ranks(launch, backend, tmp_path):
    job = {"checkpoint_dir": tmp_path / "checkpoints"}
    assert launch(Trainee(epochs=1, backend=backend, job=job), 2).results
    grown = launch(Trainee(epochs=2, backend=backend, job=job), 3)
    assert [it[0]["steps"] for it in grown.results] == [8] * 3, grown.verdict
    assert len({it[0]["draws"][1] for it in grown.results}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp", "zero", "tensor"])
def test_sharded_state_resumes_from_its_checkpoint(launch, backend, tmp_path, kind):
    calm = launch(Sharded(kind=kind, backend=backend))
    job = {"checkpoint_dir": tmp_path / "checkpoints"}
    disturbed = launch(Sharded(kills((1, "forward", 5)), kind=kind, backend=backend, job=job, saves_at=(3,)))
    assert calm.results and differences(disturbed.results, calm.results) == [], disturbed.verdict
    assert [it["step"] for it in disturbed.events("resumed")] == [3]


@pytest.mark.slow
def test_drift_is_found_and_a_loader_pins_its_batches(launch, backend):
    def body(rank):
        device, model, optimizer = start(backend, rank)
        rows = torch.rand(100, 4) + rank
        for network in model, model.module:
            for inputs in instep.DataLoader(rows, 2, pin_memory=True, num_workers=1):
                assert inputs.is_pinned()
                optimizer.zero_grad()
                network(inputs.to(device, non_blocking=True)).square().mean().backward()
                optimizer.step()
                time.sleep(0.001)
        for _ in range(100):
            optimizer.step()
        dist.barrier()

    run = launch(body)
    (warning,) = run.events("warning")
    assert run.results and "have drifted apart" in warning["summary"]


@pytest.mark.parametrize("aborts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_survivor_that_outruns_a_dead_peers_collective_gives_what_was_written(launch, backend, aborts):
    def body(rank, fatal):
        if aborts:
            os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="2", NCCL_LIKE_NOTICES_DEAD_PEERS="1")
        device, model, optimizer = start(backend, rank, nn.BatchNorm1d(4))
        meter = {name: torch.zeros((), device=device) for name in ("steps", "sum")} | {"count": 0}
        host, copied = {"iterations": 0}, {"values": []}
        job = instep.Job(
            {"model": model, "optimizer": optimizer, "meter": meter, "host": host, "copied": copied}
        )
        for index in job.batches(range(5)):
            with job.step() as step:
                optimizer.zero_grad()
                model(torch.rand(3, 4, device=device) + index).pow(3).mean().backward()
                optimizer.step()
                meter["steps"] = meter["steps"] + 1
                step.record(weight=1 - rank, early=meter["steps"] * (index <= 2))
            host["iterations"] += 1
            if index == 2:
                job.metrics()
            die_at(job, fatal)
            dist.all_reduce(two := torch.ones((), device=device))
            meter.update(sum=meter["sum"] + two, count=meter["count"] + 1)
            copied["values"].append(two.to("cpu", non_blocking=True))
            optimizer.param_groups[0]["lr"] = 0.25 / two
            step.record(two=two)
        assert meter["count"] == 5 - job.resumed and copied["values"] == [2] * meter["count"]
        assert (meter["steps"], meter["sum"]) == (5, 2 * meter["count"])
        assert host["iterations"] == 5 or rank == 1
        assert job.metrics() == {"early": 0, "two": 2}
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    check_kill_changes_nothing(launch, body, 3)


def test_copy_for_undo_that_is_queued_behind_a_dead_peers_collective_is_not_given(launch, backend):
    def body(rank, fatal):
        device, model, optimizer = start(backend, rank)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for _ in job.batches(range(5)):
            die_at(job, fatal)
            dist.all_reduce(inputs := torch.rand(3, 4, device=device))
            with job.step(undo=True):
                optimizer.zero_grad()
                (loss := model(inputs).square().mean()).backward()
                assert loss.item() > 0
                optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    check_kill_changes_nothing(launch, body, 2)


def test_copy_for_undo_is_given_while_its_putting_back_is_queued_behind_a_collective(launch, backend):
    def body(rank, fatal):
        device, model, optimizer = start(backend, rank)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for _ in job.batches(range(5)):
            with job.step(undo=True):
                optimizer.zero_grad()
                model(torch.rand(3, 4, device=device)).square().mean().backward()
                optimizer.step()
                die_at(job, fatal)
                dist.all_reduce(torch.ones(1, device=device))
                assert job.resumed or job.step_count != fatal
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    check_kill_changes_nothing(launch, body, 2)


class Shadow:
    def __init__(self):
        self.values = None

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


@pytest.mark.parametrize("size", [4, pytest.param(1 << 15, marks=pytest.mark.slow)])
def test_tensors_in_dicts_and_entries_come_back_on_the_devices_that_they_were_on(launch, backend, size):
    def body(rank, fatal):
        device, model, optimizer = start(backend, rank)
        kept, shadow = {"queue": [], "center": None, "on_host": ()}, Shadow()
        job = instep.Job({"model": model, "optimizer": optimizer, "kept": kept, "shadow": shadow})
        for _ in job.batches(range(4)):
            with job.step():
                optimizer.zero_grad()
                die_at(job, fatal)
                (outputs := model(torch.rand(4, device=device))).sum().backward()
                optimizer.step()
                kept["queue"].append(outputs := outputs.detach())
                kept["on_host"] += (outputs.cpu(),)
                kept["center"] = outputs if kept["center"] is None else kept["center"] + outputs
                bias = model.module[0].bias.detach().repeat(size // 4)
                shadow.values = bias if shadow.values is None else shadow.values + bias
        tensors = [torch.cat(kept["queue"]), torch.cat(kept["on_host"]), kept["center"], shadow.values]
        return [(str(it.device), it.tolist()) for it in tensors]

    check_kill_changes_nothing(launch, body, 2)


class Remembering(nn.Identity):
    last = None

    def get_extra_state(self):
        return {"last": self.last}

    def set_extra_state(self, saved):
        self.last = saved["last"]


class Lookahead(Shadow):
    def __init__(self, optimizer):
        super().__init__()
        self.param_groups = optimizer.param_groups

    def state_dict(self):
        return {"values": self.values}


@pytest.mark.slow
def test_tensors_in_unusual_places_come_back_on_the_device(launch, backend):
    def body(rank, fatal):
        device, model, optimizer = start(backend, rank, layer := Remembering())
        wrapper, kept = Lookahead(optimizer), {"placeholder": torch.zeros(4), "parameter": None}
        job = instep.Job({"model": model, "optimizer": optimizer, "kept": kept, "wrapper": wrapper})
        for index in job.batches(range(3)):
            die_at(job, fatal)
            with job.step():
                if index == 0:
                    ones = torch.ones(4, device=device)
                    layer.last = wrapper.values = kept["placeholder"] = optimizer.param_groups[0]["clip"] = (
                        ones
                    )
                    kept["parameter"] = nn.Parameter(ones)
        tensors = layer.last, wrapper.values, optimizer.param_groups[0]["clip"], *kept.values()
        return [(str(it.device), it.tolist()) for it in tensors]

    check_kill_changes_nothing(launch, body, 2)


@pytest.mark.slow
def test_value_that_cannot_be_copied_does_not_end_a_step(launch, backend):
    def body(rank):
        device, model, _ = start(backend, rank)
        job = instep.Job({"model": model, "kept": (kept := {})})
        for _ in job.batches(range(2)):
            with job.step():
                kept["top"] = model.module(torch.ones(2, 4, device=device)).max(1)
        return job.step_count

    assert launch(body).results == [2, 2]
