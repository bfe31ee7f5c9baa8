"""A lost step must free what it held, or the next would run out of memory too."""

import ctypes
import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import instep

from .parts import Training, batch_of, run_out_of_memory


@pytest.mark.parametrize("place", ["forward", "after_forward", "backward"])
def test_activations_of_a_failed_step_are_freed_before_the_next(ranks, place):
    def body(rank):
        gc.disable()
        training, storages = Training(), []

        def watch(_module, _inputs, output):
            storages.append(weakref.ref(output.untyped_storage()))
            if place == "forward" and rank == 1 and len(storages) == 1:
                run_out_of_memory()
            if place == "backward" and rank == 1 and len(storages) == 1:
                output.register_hook(run_out_of_memory)

        training.module[1].register_forward_hook(watch)
        alive = []
        for key in training.job.batches(range(1 + rank)):
            alive += [storage() is not None for storage in storages]
            with training.job.step():
                outputs = {"logits": training.model(batch_of(key)).view(-1)}
                loss = outputs["logits"].sum()
                if place == "after_forward" and (rank, key) == (1, 0):
                    run_out_of_memory()
                loss.backward()
                training.optimizer.step()
        return alive

    assert ranks(2, body).results == [[False], [False]]


def test_outputs_of_a_lost_step_do_not_outlive_the_variables_that_name_them(ranks):
    def body(rank):
        training, storages = Training(), []
        for key in training.job.batches(range(3)):
            with training.job.step() as step:
                logits = training.model(batch_of(key))
                outputs = {"scores": logits.exp()}
                storages += [weakref.ref(it.untyped_storage()) for it in (logits, outputs["scores"])]
                if key == 0:
                    step.skip()
        return [storage() is not None for storage in storages]

    assert ranks(1, body).results == [[False] * 4 + [True] * 2]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_ten_thousand_steps_with_a_failure_in_every_tenth_leave_memory_flat(ranks):
    def footprint():
        """What malloc and Python have handed out. The resident size also moves with the heap's holes."""

        class Heap(ctypes.Structure):
            _fields_ = (("sizes", ctypes.c_size_t * 10),)

        gc.collect()
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Heap
        sizes = mallinfo().sizes
        return (sizes[4] + sizes[7]) // 1024, sys.getallocatedblocks()

    def body(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        job, marks = instep.Job({"model": model, "optimizer": optimizer}), []
        for attempts, _ in enumerate(job.batches(range(20_000)), 1):
            with job.step():
                loss = model(torch.ones(16, 64)).sum()
                if attempts % 20 == 10 * rank:
                    run_out_of_memory()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            if attempts in (1000, 10_000):
                marks.append(footprint())
            if attempts == 10_000:
                job.stop()
        return job.step_count, marks

    for steps, ((kib_before, objects_before), (kib, objects)) in ranks(2, body).results:
        assert steps == 9000
        assert kib - kib_before < 64 and objects - objects_before < 500
