"""What a lost step must put back. Each of these would otherwise give a wrong model with no error."""

import random
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep

from .parts import Training, batch_of, network, run_out_of_memory, same_bits, wrapped

BAD = 999


def check_same_as_calm(ranks, train, position, size=2):
    """`train(keys)` returns weights. The last rank has one bad batch at `position`."""

    def body(rank):
        keys = [10 * rank + step for step in range(5)]
        with_bad = [*keys[:position], BAD, *keys[position:]] if rank == size - 1 else keys
        return train(with_bad), train(keys)

    outcome = ranks(size, body)
    for disturbed, calm in outcome.results:
        assert same_bits(disturbed, calm)
    assert [(skip["rank"], skip["batch"]) for skip in outcome.of("skip")] == [(size - 1, position)]
    return outcome


def fail_late(key):
    """Peers are in their next call by then, which must be drained."""
    if key == BAD:
        time.sleep(0.1)
        run_out_of_memory()


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("ddp", [{}, {"static_graph": True}], ids=str)
def test_failure_before_forward_leaves_buckets_and_statistics_right(ranks_on_each_backend, position, ddp):
    def train(keys):
        training = Training(nn.BatchNorm1d(4), ddp=ddp)
        for key in training.job.batches(keys):
            with training.job.step():
                fail_late(key)
                training.train(key)
        return training.weights()

    check_same_as_calm(ranks_on_each_backend, train, position)


def test_bucket_order_is_never_drained_when_a_second_forward_reorders(ranks_on_each_backend):
    def train(keys):
        training = Training()
        for key in training.job.batches(keys):
            with training.job.step():
                training.backward(key)
                fail_late(key)
                training.loss(key + 1).backward()
                training.optimizer.step()
        return training.weights()

    check_same_as_calm(ranks_on_each_backend, train, 0, size=3)


def test_forward_without_gradients_on_the_failed_rank_does_not_switch_buffer_sync_off(ranks):
    def train(keys):
        training = Training(nn.BatchNorm1d(4))
        for key in training.job.batches(keys):
            with training.job.step():
                if key == BAD:
                    with torch.no_grad():
                        training.loss(key)
                    run_out_of_memory()
                training.train(key)
        return training.weights()

    check_same_as_calm(ranks, train, 2)


@pytest.mark.parametrize("update_in_block", [True, False])
def test_scaler_that_has_unscaled_forgets_it_and_an_infinite_gradient_still_commits(ranks, update_in_block):
    def train(keys):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        training = Training(dtype=torch.float32, state=lambda _: {"scaler": scaler})
        for key in training.job.batches(keys):
            with training.job.step():
                training.optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = training.loss(key) * (torch.inf if key == 3 else 1)
                scaler.scale(loss).backward()
                scaler.unscale_(training.optimizer)
                fail_late(key)
                scaler.step(training.optimizer)
                if update_in_block:
                    scaler.update()
            if not update_in_block:
                scaler.update()
        assert (training.job.step_count, scaler.get_scale()) == (5, 65536)
        return training.weights()

    check_same_as_calm(ranks, train, 1)


def test_lbfgs_with_undo_takes_back_its_inner_updates(ranks):
    def train(keys):
        model = wrapped(network())
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, tolerance_change=0)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for key in job.batches(keys):
            evaluations = []

            def closure(key=key, evaluations=evaluations):
                evaluations.append(key)
                if len(evaluations) == 3:
                    fail_late(key)
                optimizer.zero_grad()
                loss = model(batch_of(key)).square().mean()
                loss.backward()
                return loss

            with job.step(undo=True):
                optimizer.step(closure)
        return model.state_dict()

    check_same_as_calm(ranks, train, 2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.timeout(300)
def test_compiled_model_loses_a_step_like_any_other(ranks, backend):
    class Residual(nn.BatchNorm1d):
        def forward(self, inputs):
            return inputs + super().forward(inputs).sin()

    def train(keys):
        training = Training(Residual(4), ddp={"bucket_cap_mb": 25})
        training.model = torch.compile(training.model, backend=backend)
        training.job = instep.Job({"model": training.model, "optimizer": training.optimizer})
        for key in training.job.batches(keys):
            with training.job.step():
                training.optimizer.zero_grad()
                loss = training.loss(key)
                fail_late(key)
                loss.backward()
                training.optimizer.step()
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"]
        return training.weights()

    check_same_as_calm(ranks, train, 1)


def test_healthy_rank_never_sees_drained_data(worlds_on):
    def body(rank):
        job, seen = instep.Job({}), []
        for key in job.batches([BAD, 1] if rank else [0]):
            with job.step():
                fail_late(key)
                total = torch.ones(1)
                dist.all_reduce(total)
                seen.append(total.item())
        for key in job.batches([BAD, 1] if rank else [0]):
            with job.step():
                fail_late(key)
                seen.append(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item())
        return seen

    for backend in ("shared_memory", "gloo"):
        assert worlds_on(backend)(2, body).results == [[2, 2], [2, 2]]


def test_ranks_that_all_skip_on_a_shared_value_all_drop_their_batches(ranks_on_each_backend):
    def body(rank):
        job, seen = instep.Job({}), []
        for index in job.batches(range(4)):
            with job.step() as step:
                total = torch.tensor(float(index))
                work = dist.all_reduce(total, async_op=True)
                time.sleep(0.05 * rank)
                work.wait()
                if total.item() == 2:
                    step.skip()
                seen.append(index)
        return seen

    assert ranks_on_each_backend(2, body).results == [[0, 2, 3]] * 2


def test_small_state_is_put_back_in_place_even_if_changed_after_the_block(ranks):
    class Warmup:
        steps = 0

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state.pop("steps")

    def body(rank):
        history, warmup = [], Warmup()
        counts = {"keys": history, "total": torch.zeros(1)}
        training = Training(state=lambda _: {"counts": counts, "warmup": warmup})
        counts["array"] = numpy.zeros(1)
        for key in training.job.batches([1, BAD, 2] if rank else [1, 2]):
            training.optimizer.param_groups[0]["lr"] *= 0.5
            with training.job.step():
                history.append(key)
                fail_late(key)
                training.train(key)
            counts["total"] += 1
            counts["array"] += 1
            warmup.steps += 1
        rate = training.optimizer.param_groups[0]["lr"]
        return (
            history,
            counts["keys"] is history,
            counts["total"].item(),
            counts["array"][0],
            warmup.steps,
            rate,
        )

    assert ranks(2, body).results == [([1, 2], True, 2, 2, 2, 0.025)] * 2


def test_retry_draws_the_same_numbers_and_the_rank_that_dropped_its_batch_new_ones(ranks):
    def body(rank):
        job, draws = instep.Job({}), []
        for index in job.batches(range(1 + rank)):
            draws.append((random.random(), numpy.random.randn(), torch.rand(1).item()))
            with job.step() as step:
                if (rank, index) == (1, 0):
                    step.skip("a bad draw")
        return draws

    healthy, dropper = ranks(2, body).results
    assert healthy[0] == healthy[1]
    assert all(first != second for first, second in zip(*dropper, strict=True))


def test_batch_comes_again_as_it_was_although_the_program_edits_it(ranks):
    def body(rank):
        job, seen = instep.Job({}), []
        batches = [
            {"x": torch.ones(1), "y": numpy.ones(1), "bad": rank == 1 and key == 2} for key in range(3 + rank)
        ]
        for batch in job.batches(batches):
            with job.step() as step:
                batch["x"] *= 2
                batch["y"] *= 2
                seen.append((batch.pop("x").item(), batch["y"][0]))
                if batch.pop("bad"):
                    step.skip()
        return seen

    assert ranks(2, body).results == [[(2, 2)] * 4] * 2


def test_batch_comes_again_without_the_gradient_that_the_lost_step_gave_it(ranks):
    def body(rank):
        job, gradients = instep.Job({}), []
        for inputs in job.batches(torch.ones(1) for _ in range(2 + 2 * rank)):
            with job.step() as step:
                inputs.requires_grad_().sum().backward()
                gradients.append(inputs.grad.item())
                if rank and job.batch_index in (1, 2):
                    step.skip()
        return gradients

    assert ranks(2, body).results == [[1] * 4] * 2


def test_rank_that_leaves_out_the_backward_pass_or_the_update_drops_its_batch(ranks_on_each_backend):
    def body(rank):
        training = Training(nn.BatchNorm1d(4))
        for key in training.job.batches([1, -1, -2, -3, 2] if rank else [1, 2]):
            with training.job.step():
                if key == -1:
                    continue
                training.optimizer.zero_grad()
                loss = training.loss(abs(key))
                if key != -2:
                    loss.backward()
                if key != -3:
                    training.optimizer.step()
        return training.weights(), Training(nn.BatchNorm1d(4)).run([1, 2])

    outcome = ranks_on_each_backend(2, body)
    assert all(same_bits(*result) for result in outcome.results)
    assert [skip["cause"].split(" that")[0] for skip in outcome.of("skip")] == [
        *["it left out a forward or backward pass"] * 2,
        "it left out an update",
    ]


def test_exception_that_the_program_catches_outside_the_block_drops_the_batch(ranks):
    def train(keys):
        training = Training(nn.BatchNorm1d(4))
        for key in training.job.batches(keys):
            try:
                with training.job.step():
                    loss = training.loss(key)
                    if key == BAD:
                        raise KeyError(key)
                    loss.backward()
                    training.optimizer.step()
                    training.optimizer.zero_grad()
            except KeyError:
                pass
        return training.weights()

    check_same_as_calm(ranks, train, 1)
