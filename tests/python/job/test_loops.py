"""Epochs, batches, fillers, stopping and metrics."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import instep
from harness import environment

from .parts import Training, batch_of, network, same_bits, wrapped


def test_rank_that_runs_out_repeats_its_own_batch_and_one_with_none_borrows(ranks):
    def body(rank):
        job, seen = instep.Job({}), []
        batches = job.batches([[], [10], [20, 21, 22]][rank])
        for key in batches:
            with job.step() as step:
                seen.append((key, step.filler, job.batch_index))
        return len(batches), seen

    assert ranks(3, body).results == [
        (3, [(10, True, 0), (10, True, 1), (10, True, 2)]),
        (3, [(10, False, 0), (10, True, 1), (10, True, 2)]),
        (3, [(20, False, 0), (21, False, 1), (22, False, 2)]),
    ]


def test_iterables_of_unknown_length_work_and_have_no_len(ranks):
    def body(rank):
        training = Training()
        with pytest.raises(TypeError, match="no len"):
            len(training.job.batches(iter([1]) if rank else [1]))
        assert len(training.job.batches(range(4 + rank), accumulate=2)) == 3
        return training.run(key for key in range(2 * rank)), training.job.step_count

    (first, steps), (second, _) = ranks(2, body).results
    assert steps == 2 and same_bits(first, second)


def test_filler_has_no_weight_even_if_it_is_nan_or_a_parameter_thaws_in_the_step(ranks):
    def train(rank, keys):
        training = Training()
        training.module.requires_grad_(False)
        for key in training.job.batches(keys):
            with training.job.step() as step:
                training.module.requires_grad_(True)
                training.optimizer.zero_grad()
                (training.loss(key) * (torch.nan if step.filler else 1)).backward()
                training.optimizer.step()
                training.module.requires_grad_(False)
        return training.weights()

    for uneven, even in ranks(
        2, lambda rank: (train(rank, [1, 2] if rank else []), train(rank, [1, 2]))
    ).results:
        assert same_bits(uneven, even)


def test_gradients_that_the_program_reduces_itself_are_weighed_too(ranks):
    def train(keys):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for key in job.batches(keys):
            with job.step():
                optimizer.zero_grad()
                model(batch_of(key)).square().mean().backward()
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
                optimizer.step()
        return model.state_dict()

    assert all(same_bits(*both) for both in ranks(2, lambda rank: (train([1] * rank), train([1]))).results)


@pytest.mark.parametrize("empty", [0, 1])
def test_averaged_copy_stays_equal_on_a_rank_that_runs_fillers(ranks, empty):
    def body(rank):
        module = network(nn.BatchNorm1d(4))
        model, average = wrapped(module), torch.optim.swa_utils.AveragedModel(module)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job = instep.Job({"all": nn.ModuleList([model, average]), "optimizer": optimizer})
        for key in job.batches([] if rank == empty else [1, 2, 3]):
            with job.step():
                optimizer.zero_grad()
                model(batch_of(key)).square().mean().backward()
                optimizer.step()
                average.update_parameters(module)
        return dict(average.named_parameters()) | {"count": average.n_averaged}

    assert same_bits(*ranks(2, body).results)


def test_filler_that_fails_is_replaced_by_a_borrowed_one(ranks):
    def body(rank):
        job, seen = instep.Job({}), []
        for key in job.batches([5, 6] if rank else [1]):
            with job.step() as step:
                seen.append(key)
                if step.filler and key == 1:
                    step.skip()
        return seen

    assert ranks(2, body).results == [[1, 1, 5], [5, 6, 6]]


def test_sync_batch_norm_gets_one_warning_about_fillers(ranks):
    def body(rank):
        job = instep.Job({"model": nn.SyncBatchNorm(4)})
        for _ in job.batches(range(3 * rank)):
            with job.step():
                pass

    (warning,) = ranks(2, body).of("warning")
    assert "SyncBatchNorm" in warning["text"]


def test_accumulated_batches_sync_gradients_only_on_the_last(ranks):
    def body(rank):
        training, synced = Training(), []
        for keys in training.job.batches(range(5), accumulate=3):
            with training.job.step():
                training.optimizer.zero_grad()
                for key in keys:
                    training.loss(key).backward()
                    synced.append(training.model.require_backward_grad_sync)
                training.optimizer.step()
        return synced

    assert ranks(2, body).results == [[False, False, True, False, True]] * 2


def test_epochs_set_the_samplers_epoch_and_a_larger_count_extends_them(ranks):
    def body(rank):
        job, sampler = instep.Job({}), DistributedSampler(range(8))
        loader = DataLoader(range(8), batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False))
        return [
            (count, epoch, sampler.epoch)
            for count in (2, 2, 3)
            for epoch in job.epochs(count)
            if list(job.batches(loader))
        ]

    assert ranks(2, body).results == [[(2, 0, 0), (2, 1, 1), (3, 2, 2)]] * 2


@pytest.mark.parametrize(
    ("place", "steps", "tails"), [("in_step", 5, 2), ("after_step", 5, 2), ("in_tail", 3, 1)]
)
def test_stop_on_one_rank_ends_both_loops_on_all_after_the_same_step(ranks, place, steps, tails):
    def body(rank):
        training, epochs_ended = Training(), 0
        job = training.job
        for _ in job.epochs(9):
            for key in job.batches(range(3)):
                with job.step():
                    if (place, rank, job.step_count) == ("in_step", 2, 4):
                        job.stop()
                    training.train(key)
                if (place, rank, job.step_count) == ("after_step", 2, 5):
                    job.stop()
            epochs_ended += 1
            if (place, rank) == ("in_tail", 2):
                job.stop()
        return job.step_count, epochs_ended, list(job.batches(range(3))), list(job.epochs(20))

    assert ranks(3, body).results == [(steps, tails, [], [])] * 3


def test_outer_loop_that_a_stop_does_not_end_gets_one_warning(ranks):
    def body(rank):
        job = instep.Job({})
        for _ in range(3):
            for _ in job.batches(range(2)):
                job.stop()

    (warning,) = ranks(2, body).of("warning")
    assert "job.epochs" in warning["text"]


def test_break_on_all_ranks_is_no_fault(ranks):
    def body(rank):
        training = Training()
        for _ in training.job.epochs(2):
            for key in training.job.batches(range(5)):
                with training.job.step():
                    training.train(key)
                break
        training.optimizer.step()
        return training.job.step_count

    assert ranks(2, body).results == [2, 2]


def test_metrics_are_weighted_means_over_real_committed_batches(ranks):
    def body(rank):
        job = instep.Job({})
        for value in job.batches([1.0, 100.0, 3.0] if rank else [8.0]):
            with job.step() as step:
                step.record(weight=1 + rank, loss=torch.tensor(value, requires_grad=True))
                if value == 100:
                    step.skip()
            if rank:
                step.record(late=value)
        with pytest.raises(TypeError, match=r"loss must be a real number.*shape \[2\]"):
            step.record(loss=torch.ones(2))
        return job.metrics(), job.metrics()

    assert ranks(2, body).results == [({"loss": (8 + 2 * 1 + 2 * 3) / 5, "late": 2}, {})] * 2


def test_several_jobs_and_a_new_group_work_in_one_script(ranks, tmp_path):
    def body(rank):
        first, second = Training(), Training()
        weights = [first.run([rank]), second.run([rank])]
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="group was destroyed"):
            first.run([rank])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        return [*weights, Training().run([rank])]

    first, *others = ranks(2, body).results[0]
    assert all(same_bits(first, other) for other in others)


def test_plain_process_is_a_world_of_one_and_a_group_with_no_guard_is_refused(tmp_path):
    program = """if True:
        import torch, torch.distributed as dist, instep
        model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for index in job.batches(range(3)):
            with job.step() as step:
                optimizer.zero_grad()
                model(torch.randn(3, 2)).sum().backward()
                step.record(index=index)
                if index == 1:
                    raise MemoryError
                optimizer.step()
        print(job.step_count, job.metrics(), job.once(len, "ab"), job.evaluate(len, "a"))
        print(int(model[1].num_batches_tracked))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        instep.Job({})
    """
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True, timeout=100)
    assert result.stdout == "2 {'index': 1.0} 2 [1]\n2\n", result.stderr
    assert result.stderr.startswith("instep: rank 0 skips batch 1: MemoryError")
    assert "`instep run` in place of torchrun" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("passes_over", ["in the block", "before it"])
def test_batch_that_all_ranks_passed_over_is_not_lent_again_and_again(ranks, passes_over):
    def body(rank):
        training, trained = Training(), []
        for key in training.job.batches([None, 1, 2] if rank else []):
            if key is None and passes_over == "before it" and not training.job.batch_index:
                continue
            with training.job.step() as step:
                if key is not None:
                    training.train(key)
            if step.committed and key is not None and not step.filler:
                trained.append(key)
        return trained

    assert ranks(2, body).results == [[], [1, 2]]
