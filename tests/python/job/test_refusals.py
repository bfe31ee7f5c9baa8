"""What cannot be done right ends the job with its reason."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep

from .parts import Training, batch_of, network, run_out_of_memory, same_bits, wrapped


def in_steps(training, action, **options):
    for key in training.job.batches(range(12), **options):
        with training.job.step() as step:
            action(key, step)


def nested_steps(training):
    in_steps(training, lambda *_: training.job.step().__enter__())


def second_step_on_a_batch(training):
    for _ in training.job.batches(range(1)):
        for _ in range(2):
            with training.job.step():
                pass


def step_outside_batches(training):
    with training.job.step():
        pass


def update_outside_a_step(training):
    for key in training.job.batches(range(1)):
        training.train(key)


def loop_inside_a_loop(training):
    for _ in training.job.batches(range(2)):
        list(training.job.batches(range(2)))


def once_inside_a_step(training):
    in_steps(training, lambda *_: training.job.once(print))


def model_missing(training):
    other = wrapped(network())
    in_steps(training, lambda key, _: other(batch_of(key)))


def optimizer_missing(training):
    other = torch.optim.Adam(training.model.parameters())
    in_steps(training, lambda *_: other.step())


def scaler_missing(training):
    in_steps(training, lambda *_: torch.amp.GradScaler("cpu").step(training.optimizer))


def parameter_changed_early(training):
    def action(key, _):
        if key == 6:
            training.module[0].bias.detach().mul_(0.5)
        training.train(key)

    in_steps(training, action)


def parameter_changed_through_data(training):
    in_steps(training, lambda *_: training.module[0].bias.data.add_(1e-12))


def gradients_carried(training):
    def action(key, _):
        training.loss(key).backward()
        if key % 7 == 6:
            training.optimizer.step()
            training.optimizer.zero_grad()

    in_steps(training, action)


def accumulation_cut_short(training):
    def action(keys, _):
        for key in keys:
            training.backward(key)
            break
        training.optimizer.step()

    in_steps(training, action, accumulate=2)


def skip_after_the_update(training):
    in_steps(training, lambda key, step: (training.train(key), step.skip()))


def failed_update_that_is_caught(training):
    training.optimizer.register_step_pre_hook(run_out_of_memory)
    for key in training.job.batches(range(2)):
        with pytest.raises(RuntimeError, match="undo=True"), training.job.step():
            training.train(key)


def stateful_communication_hook(training):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    training.model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
    in_steps(training, run_out_of_memory)


MISUSES = {
    nested_steps: "cannot be nested",
    second_step_on_a_batch: "only one step",
    step_outside_batches: "inside a loop over job.batches",
    update_outside_a_step: "updates outside",
    loop_inside_a_loop: "another loop",
    once_inside_a_step: "job.once cannot be inside",
    model_missing: r"DDP model \(Sequential\) is used in a step",
    optimizer_missing: r"optimizer \(Adam\) is used in a step",
    scaler_missing: "GradScaler is used in a step",
    parameter_changed_early: r"model\.module\.0\.bias changed before.*undo=True",
    parameter_changed_through_data: r"model\.module\.0\.bias changed before",
    gradients_carried: "accumulate=N",
    accumulation_cut_short: "were not synced",
    skip_after_the_update: "after the step's update",
    failed_update_that_is_caught: "no known state",
    stateful_communication_hook: "hook has state",
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_is_refused_even_if_its_type_is_in_skip_on(ranks, misuse):
    def body(rank):
        with pytest.raises(RuntimeError, match=MISUSES[misuse]):
            misuse(Training(skip_on=RuntimeError))

    assert not ranks(2, body).of("skip")


def test_parameter_that_gets_no_gradient_raises_ddps_own_error_before_the_update(ranks):
    def body(rank):
        training = Training()
        training.module[0].forward = lambda inputs: inputs
        with pytest.raises(RuntimeError, match="find_unused_parameters"):
            training.run([rank])
        return training.weights()

    outcome = ranks(2, body)
    assert same_bits(outcome.results[0], network().state_dict()) and not outcome.of("skip")


def test_bad_arguments_are_named(ranks):
    def body(rank):
        job = instep.Job({})
        for error, text, call in [
            (TypeError, "state must be a dict", lambda: instep.Job(nn.Linear(1, 1))),
            (TypeError, r"state\['epoch'\] is of type int", lambda: instep.Job({"epoch": 3})),
            (TypeError, "skip_on takes", lambda: instep.Job({}, skip_on=[KeyboardInterrupt])),
            (ValueError, "max_skips must be at least 0", lambda: instep.Job({}, max_skips=-1)),
            (RuntimeError, "Jobs differ: state is", lambda: instep.Job({f"counts{rank}": {}})),
            (TypeError, "takes an iterable", lambda: job.batches(3)),
            (ValueError, "accumulate must be at least 1", lambda: job.batches([], accumulate=0)),
            (TypeError, "epochs must be a whole number", lambda: job.epochs(2.5)),
            (RuntimeError, "same number of epochs", lambda: list(job.epochs(rank))),
            (TypeError, "takes a function", lambda: job.once(3)),
        ]:
            with pytest.raises(error, match=text):
                call()

    ranks(2, body)


@pytest.mark.parametrize("trouble", ["failure", "uneven"])
@pytest.mark.parametrize("sharding", ["fsdp", "zero"])
def test_sharded_state_trains_but_has_no_skips_or_fillers(ranks, sharding, trouble):
    def body(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if sharding == "fsdp":
            model = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        else:
            model = wrapped(network())
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        job = instep.Job({"model": model, "optimizer": optimizer})
        for key in job.batches(range(2 + (trouble == "failure" or rank))):
            with job.step():
                if (rank, key) == (1, 2):
                    raise MemoryError(f"after {job.step_count} steps")
                optimizer.zero_grad()
                model(batch_of(key)).sum().backward()
                optimizer.step()

    summary = ranks.failing(2, body).verdict["summary"]
    assert "sharded state" in summary
    assert ("after 2 steps" if trouble == "failure" else "have a batch 2") in summary


def test_sharded_model_cannot_run_as_a_group_of_one(ranks):
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
        job = instep.Job({"model": model})
        for alone in (job.once, job.evaluate):
            with pytest.raises(RuntimeError, match="a sharded model needs all ranks"):
                alone(lambda: model(batch_of(0)))
        return model(batch_of(0)).tolist()

    first, second = ranks(2, body).results
    assert first == second == network()(batch_of(0)).tolist()


def test_too_many_failures_in_a_row_end_the_job_with_the_last_cause(ranks):
    def body(rank):
        training = Training(max_skips=2)
        in_steps(
            training,
            lambda key, _: run_out_of_memory() if rank and key not in (2, 5) else training.train(key),
        )

    outcome = ranks.failing(2, body)
    assert [skip["batch"] for skip in outcome.of("skip")] == [0, 1, 3, 4, 6, 7, 8]
    assert outcome.verdict["culprits"] == [1]
    assert "max_skips=2. The last: RuntimeError: DefaultCPUAllocator" in outcome.verdict["summary"]


def test_any_other_exception_gets_its_usual_verdict(ranks_on_each_backend):
    def body(rank):
        training = Training()
        in_steps(training, lambda key, _: training.train(key // (1 - rank)))

    verdict = ranks_on_each_backend.failing(2, body).verdict
    assert (verdict["kind"], verdict["culprits"]) == ("exception", [1])
    assert "ZeroDivisionError" in verdict["summary"]


@pytest.mark.parametrize("then", ["barrier", "exit", "next_epoch"])
@pytest.mark.parametrize("before_step", [True, False])
def test_break_on_one_rank_gets_a_verdict_that_names_stop(ranks, before_step, then):
    def body(rank):
        training = Training()
        for _ in training.job.epochs(2 if then == "next_epoch" else 1) if then == "next_epoch" else [0]:
            for key in training.job.batches(range(5)):
                if before_step and (rank, key) == (1, 2):
                    break
                with training.job.step():
                    training.train(key)
                if (rank, key) == (1, 2):
                    break
        sys.exit(0) if then == "exit" else dist.barrier()

    verdict = ranks.failing(2, body).verdict
    assert verdict["kind"] == ("left" if then == "exit" else "mismatch")
    assert "job.stop()" in verdict["hint"]


@pytest.mark.parametrize(("fault", "hint"), [("break", "job.stop()"), ("metrics", "must call job.metrics")])
def test_what_one_rank_does_alone_between_epochs_gets_a_verdict_that_says_so(ranks, fault, hint):
    def body(rank):
        job = instep.Job({})
        for _ in job.epochs(2):
            if (rank, fault) == (0, "break"):
                break
            if rank == 0:
                job.metrics()
        dist.barrier()

    verdict = ranks.failing(2, body).verdict
    assert verdict["kind"] == "mismatch" and hint in verdict["hint"]


def test_rank_that_passes_the_block_by_gets_a_verdict_that_names_skip(ranks):
    def body(rank):
        training = Training()
        for key in training.job.batches(range(5)):
            if (rank, key) != (1, 2):
                with training.job.step():
                    training.train(key)

    verdict = ranks.failing(2, body).verdict
    assert verdict["kind"] == "mismatch" and "step.skip()" in verdict["hint"]


def test_collective_on_one_rank_is_a_mismatch_and_no_skip(ranks_on_each_backend):
    def body(rank):
        training = Training()

        def action(key, _):
            training.backward(key)
            if rank == 0:
                dist.all_reduce(torch.ones(7))
            training.optimizer.step()

        in_steps(training, action)

    outcome = ranks_on_each_backend.failing(2, body)
    assert outcome.verdict["kind"] == "mismatch" and not outcome.of("skip")
    assert [rank["doing"] for rank in outcome.verdict["ranks"]] == [
        "all_reduce float32[7]",
        "agreement on the step",
    ]


def test_mismatch_that_the_backend_misreads_commits_nothing(worlds_on, nccl_like, tmp_path):
    def body(rank):
        training = Training()

        def action(key, _):
            dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))
            training.train(key)
            (tmp_path / "updated").touch()

        in_steps(training, action)

    assert worlds_on("nccl_like").failing(2, body).verdict["kind"] == "mismatch"
    assert not (tmp_path / "updated").exists()


@pytest.mark.parametrize(
    ("updates", "reason"), [(([0], [1]), "different optimizers"), (([0], [0, 1]), "may differ")]
)
def test_ranks_that_update_differently_are_stopped(ranks, updates, reason):
    def body(rank):
        optimizers = [torch.optim.SGD(network().parameters(), lr=0.1) for _ in range(2)]
        job = instep.Job({"first": optimizers[0], "second": optimizers[1]})
        for _ in job.batches(range(1)):
            with job.step():
                for number in updates[rank]:
                    optimizers[number].step()

    assert reason in ranks.failing(2, body).verdict["summary"]


def test_schedule_that_depends_on_a_ranks_own_number_of_batches_is_refused_before_the_update(ranks):
    def body(rank):
        training, keys = Training(), range(3 + rank)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(training.optimizer, len(keys))
        with pytest.raises(RuntimeError, match=r"different optimizers or learning rates.*len\(loader\)"):
            in_steps(training, lambda key, _: (training.train(key), scheduler.step()))
        return training.job.step_count, training.weights()

    (steps, first), (_, second) = ranks(2, body).results
    assert steps == 1 and same_bits(first, second)


def test_collective_after_the_update_warns_once_unless_undo(ranks):
    def body(rank):
        training = Training()
        for undo in (True, False):
            for key in training.job.batches(range(3)):
                with training.job.step(undo=undo):
                    training.train(key)
                    dist.all_reduce(torch.ones(1)) if undo else dist.barrier()

    (warning,) = ranks(2, body).of("warning")
    assert "this barrier" in warning["text"] and "undo=True" in warning["text"]
