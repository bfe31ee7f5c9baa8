"""State that is not a plain model's, and donors whose main thread is still running."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep.resuming import _copies

from .trainee import differences


def model_of_ones():
    dist.init_process_group("gloo")
    module = nn.Linear(2, 1, bias=False)
    nn.init.ones_(module.weight)
    return module


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


def delay_writing(until):
    give = _copies.give

    def late(*arguments):
        until()
        return give(*arguments)

    _copies.give = late


def test_loose_parameters_named_groups_and_conjugate_buffers_survive_a_kill(launch):
    def body(rank, kills):
        module, scale = model_of_ones(), nn.Parameter(torch.ones(()))
        module.register_buffer("phase", torch.tensor([1j]).conj())
        optimizer = torch.optim.Adam([*module.named_parameters(), ("scale", scale)], lr=0.1)
        job = instep.Job({"model": module, "optimizer": optimizer})
        for index in job.batches(range(6)):
            die_if(kills and rank and index == 3 and not job.resumed)
            with job.step():
                optimizer.zero_grad()
                module.phase.add_(1j)
                (module(torch.ones(2)) * scale).sum().backward()
                optimizer.step()
        return module.weight.data, scale.data, module.phase.tolist(), optimizer.param_groups[0]["param_names"]

    disturbed, calm = launch(lambda rank: body(rank, True)), launch(lambda rank: body(rank, False))
    assert [event["step"] for event in disturbed.events("resumed")] == [3]
    assert differences(disturbed.results, calm.results) == []
    assert calm.results[0][2:] == ([5j], ["weight", "scale"])


@pytest.mark.parametrize("where", ["undo", "once"])
def test_donor_gives_the_committed_weights_though_its_main_thread_changes_them(launch, where):
    def body(rank):
        module = model_of_ones()
        job = instep.Job({"model": module})
        writing = []

        def change_weights_as_they_are_written():
            die_if(rank)
            signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
            while not writing:
                time.sleep(0.01)
            module.weight.data.fill_(-100)
            time.sleep(60)

        delay_writing(lambda: (writing.append(True), time.sleep(0.3)))
        for index in job.batches(range(4)):
            fails = index == 2 and not job.resumed
            if fails and where == "once":
                job.evaluate(change_weights_as_they_are_written)
            with job.step(undo=True):
                module.weight.data.add_(1)
                if fails:
                    change_weights_as_they_are_written()
        return module.weight.tolist()

    run = launch(body)
    assert [event["step"] for event in run.events("resumed")] == [2]
    assert run.results == [[[5, 5]]] * 2


def test_state_that_is_slow_to_copy_gets_a_warning_and_constant_buffers_do_not(launch):
    def body(rank):
        module = model_of_ones()
        module.register_buffer("mask", torch.zeros(5 << 20), persistent=False)
        instep.Job({"model": module, "small": {"best": 1.0}})
        module.register_buffer("queue", torch.zeros(6 << 20))
        instep.Job({"model": module, "history": {"losses": torch.zeros(1 << 16)}})

    history, buffers = (event["text"] for event in launch(body).events("warning"))
    assert "state['history'] is large" in history and "24 MiB of buffers" in buffers


def test_hand_over_saves_what_a_checkpoint_cannot_hold_as_none_and_says_so(launch):
    def body(rank):
        values = {"seen": 0}
        job = instep.Job({"model": model_of_ones(), "values": values})
        for index in job.batches(range(4)):
            die_if(rank and index == 2 and not job.resumed)
            with job.step():
                values["seen"] += 1
                if index == 0:
                    values["window"] = range(3)
        return values

    run = launch(body)
    assert run.results == [{"seen": 4, "window": None}] * 2
    assert "['window'] is saved as None" in run.events("warning")[0]["text"]
