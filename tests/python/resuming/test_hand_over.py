"""A job that loses ranks ends with the same bits as one that does not."""

import dataclasses
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import instep

from . import soak
from .trainee import Trainee, differences

KILL = "SIGKILL"


def check_same_as_calm(launch, trainee, ranks=2, **options):
    calm = launch(dataclasses.replace(trainee, faults=[], job={}), ranks)
    disturbed = launch(trainee, ranks, **options)
    assert disturbed.results, disturbed.verdict
    assert len(disturbed.events("restarting")) == len(trainee.faults)
    assert not disturbed.events("steps_lost") and not disturbed.events("warning")
    assert differences([it[0] for it in disturbed.results], [it[0] for it in calm.results]) == []
    return disturbed


def bare_job():
    dist.init_process_group("gloo")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return instep.Job({"optimizer": optimizer}), optimizer


def kills(*places):
    return [(rank, place, step, KILL) for rank, place, step in places]


def test_kill_in_each_part_of_training_loses_nothing(launch):
    faults = kills(
        *[(1, "forward", 1), (0, "backward", 2), (2, "optimizer", 2), (0, "validation", 4), (1, "epoch", 4)],
        *[(0, "after_step", 5), (2, "load", 6), (1, "tail", 8), (0, "optimizer", 9), (2, "restored", None)],
        *[(1, "start", None), (2, "optimizer", 10), (1, "end", 12)],
    )
    run = check_same_as_calm(launch, Trainee(faults), 3)
    assert len({job_id for _, job_id, _ in run.results}) == 1
    assert "already finished" in run.events("resumed")[-1]["text"]


@pytest.mark.parametrize("uneven", [2, -2])
def test_kill_in_an_uneven_tail_loses_nothing(launch, uneven):
    faults = kills(
        (0, "optimizer", 3), (1, "optimizer", 4), (0, "optimizer", 5), (0, "forward", 10), (1, "backward", 11)
    )
    check_same_as_calm(launch, Trainee(faults, epochs=2, uneven=uneven))


@pytest.mark.parametrize(
    "options",
    [
        {"undo": True},
        {"own_generator": True},
        {"counts_epochs_itself": True},
        {"loader": {"num_workers": 1}},
        {"loader": {"num_workers": 1, "persistent_workers": True}},
        {"stop_at": 11},
    ],
    ids=lambda options: "-".join(options.get("loader", options)),
)
def test_kills_lose_nothing_in_other_kinds_of_job(launch, options):
    faults = kills((1, "optimizer", 1), (0, "tail", 4), (0, "forward", 6), (1, "epoch", 8), (0, "end", None))
    check_same_as_calm(launch, Trainee(faults, **options))


def test_kills_lose_nothing_on_gloo(launch):
    check_same_as_calm(launch, Trainee(kills((1, "backward", 2), (0, "optimizer", 5))), transport="gloo")


def test_donor_that_is_blocked_on_the_device_still_gives(launch, nccl_like):
    check_same_as_calm(launch, Trainee(kills((1, "backward", 2), (0, "forward", 5)), backend="nccl_like"))


def test_exception_and_stall_lose_nothing(launch):
    faults = [
        (1, "forward", 2, "raise"),
        ("all", "backward", 3, "raise"),
        (0, "backward", 5, "SIGSTOP"),
        (1, "load", 6, "hang"),
    ]
    run = check_same_as_calm(launch, Trainee(faults), stall_timeout=2)
    assert [verdict["kind"] for verdict in run.events("verdict")] == ["exception"] * 2 + ["stalled"] * 2


def test_batches_that_are_done_are_not_loaded_again(launch):
    run = launch(Trainee(kills((1, "forward", 2)), epochs=1))
    assert [len(loads) for _, _, loads in run.results] == [5, 5]


def test_iterator_is_read_past_again_with_a_notice(launch):
    def body(rank):
        dist.init_process_group("gloo")
        seen = {"keys": []}
        job = instep.Job({"seen": seen})
        for keys in job.batches(iter(range(7)), accumulate=2):
            with job.step():
                seen["keys"] += keys
                if (rank, job.step_count, job.resumed) == (1, 2, False):
                    os.kill(os.getpid(), signal.SIGKILL)
        return seen["keys"]

    run = launch(body)
    assert run.results == [list(range(7))] * 2
    assert any("reading past 4 batches" in event["text"] for event in run.events("message"))


def test_second_of_two_jobs_resumes_and_the_first_gives_its_final_state(launch):
    def body(rank, dies):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model, between = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), []
        for rate in (0.1, 0.01):
            optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)
            job = instep.Job({"model": model, "optimizer": optimizer})
            for _ in job.batches(range(3)):
                with job.step():
                    optimizer.zero_grad()
                    model(torch.randn(2, 2)).square().sum().backward()
                    if dies and (rate, rank, job.step_count, job.resumed) == (0.01, 1, 2, False):
                        os.kill(os.getpid(), signal.SIGKILL)
                    optimizer.step()
            between.append(model.module.weight.detach().clone())
        return between

    disturbed, calm = (launch(lambda rank, dies=dies: body(rank, dies)) for dies in (True, False))
    assert differences(disturbed.results, calm.results) == []
    assert [(event["job"], event["step"], event["finished"]) for event in disturbed.events("resumed")] == [
        ("1", 3, True),
        ("2", 2, False),
    ]


def test_survivor_that_is_blocked_after_the_block_gives_there_and_says_so(launch):
    def body(rank):
        dist.init_process_group("gloo")
        job, indices = instep.Job({}), []
        for index in job.batches(range(4)):
            with job.step():
                indices.append(index)
            if (rank, index) == (1, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        return indices

    run = launch(body)
    assert run.results == [[2, 3]] * 2
    assert "does not run again" in run.events("resumed")[0]["text"]


def test_survivor_that_is_still_in_an_attempts_first_update_gives_that_step(launch):
    def body(rank):
        job, optimizer = bare_job()
        for _ in job.batches(range(2)):
            with job.step():
                optimizer.step()
                time.sleep(0.5 * (1 - rank))
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    run = launch(body)
    assert [event["step"] for event in run.events("resumed")] == [1, 2]
    assert not run.events("steps_lost")


def test_with_no_survivor_the_last_copy_is_used_and_the_lost_steps_are_counted(launch):
    trainee = Trainee([(1, "forward", 2, KILL), (0, "forward", 5, KILL)])
    alone = launch(dataclasses.replace(trainee, faults=[(0, "forward", 2, "raise"), trainee.faults[1]]), 1)
    assert [event["steps"] for event in alone.events("steps_lost")] == [3]
    assert differences(alone.results[0][0], launch(Trainee(), 1).results[0][0]) == []


def test_verdict_promises_no_save_if_no_rank_is_left(launch):
    run = launch(Trainee(kills((0, "forward", 2))), 1, max_restarts=0)
    assert run.verdict["kind"] == "killed" and "saved" not in run.verdict["hint"]
    assert not (run.directory / "state").exists()


def test_job_gives_up_after_three_failures_with_no_progress_and_a_relaunch_goes_on(launch, tmp_path):
    run_dir = tmp_path / "kept run"
    failed = launch(Trainee([(1, "forward", 5, "raise")] * 9), run_dir=run_dir)
    assert len(failed.events("restarting")) == 3
    assert f"--run-dir '{run_dir}'" in failed.verdict["hint"]
    assert launch(lambda rank: rank, run_dir=run_dir).results == [0, 1]
    mended = launch(Trainee(), run_dir=run_dir)
    assert [event["step"] for event in mended.events("resumed")] == [5]
    assert differences(mended.results[0][0], launch(Trainee()).results[0][0]) == []
    assert not (run_dir / "state").exists()


def test_max_restarts_overrides_the_default(launch, tmp_path):
    run = launch(Trainee(kills((1, "forward", 5)), job={"checkpoint_dir": tmp_path}), max_restarts=0)
    assert run.verdict["kind"] == "killed" and not run.events("restarting")
    assert torch.load(tmp_path / "1/step-00000005.pt", weights_only=True)["job"]["step"] == 5


def test_mismatch_is_not_retried_but_its_state_is_saved(launch, tmp_path):
    def body(rank):
        dist.init_process_group("gloo")
        job = instep.Job({}, checkpoint_dir=tmp_path)
        for index in job.batches(range(4)):
            with job.step():
                dist.all_reduce(torch.ones(1 + (rank if index == 2 else 0)))

    run = launch(body)
    assert run.verdict["kind"] == "mismatch" and not run.events("restarting")
    assert str(tmp_path / "1") in run.verdict["hint"] and (tmp_path / "1/step-00000002.pt").exists()


def test_stopped_rank_is_woken_if_it_is_the_only_donor(launch):
    def body(rank):
        dist.init_process_group("gloo")
        job = instep.Job({})
        for index in job.batches(range(4)):
            with job.step():
                if index == 2 and not job.resumed:
                    time.sleep(0.3 * rank)
                    os.kill(os.getpid(), signal.SIGKILL if rank else signal.SIGSTOP)

    assert [event["step"] for event in launch(body).events("resumed")] == [2]


def test_rank_that_is_stopped_in_the_middle_of_ddps_all_reduce_has_stalled(launch):
    def body(rank):
        dist.init_process_group("gloo")
        # Its gradients take several rounds.
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 2000, bias=False))
        job = instep.Job({"model": model})
        for index in job.batches(range(3)):
            with job.step():
                model.zero_grad()
                loss = model(torch.ones(1, 2000)).sum()
                if index == 2 and not job.resumed:
                    stop = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSTOP))
                    stop.start() if rank else time.sleep(0.6)
                loss.backward()

    run = launch(body, stall_timeout=2, stall_notice=1)
    assert [(it["kind"], it["culprits"]) for it in run.events("verdict")] == [("stalled", [1])]
    assert [event["step"] for event in run.events("resumed")] == [2]


@pytest.mark.timeout(300)
def test_signals_at_random_moments_lose_nothing(environment, tmp_path):
    assert soak.run_job(1, tmp_path).total() > 0


def test_donor_waits_until_an_evaluation_has_put_the_training_weights_back(launch):
    def body(rank):
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        job = instep.Job(
            {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, config={"rank": rank}
        )

        def with_other_weights():
            model.module.weight.data += 100
            if not job.resumed:
                os.kill(os.getpid(), signal.SIGKILL) if rank == 0 else time.sleep(3)
            model.module.weight.data -= 100

        for _ in job.epochs(1):
            for _ in job.batches(range(1)):
                with job.step():
                    pass
            job.evaluate(with_other_weights)
        return job.resumed, model.module.weight.item() < 50

    assert launch(body).results == [(True, True)] * 2


def test_ranks_that_train_different_parameters_are_not_given_a_donors(launch):
    def body(rank):
        dist.init_process_group("gloo")
        head = torch.nn.Embedding.from_pretrained(torch.full((1, 1), float(rank)), freeze=False)
        job = instep.Job({"head": head, "optimizer": torch.optim.SGD(head.parameters())})
        for index in job.batches(range(3)):
            with job.step():
                if (rank, index, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 2, "0"):
                    os.kill(os.getpid(), signal.SIGKILL)
        return job.resumed, head.weight.item()

    run = launch(body)
    assert run.results == [(False, 0), (False, 1)]
    assert "different parameters" in run.events("warning")[0]["text"]


def test_jobs_of_one_name_keep_their_own_state(launch):
    def body(rank):
        dist.init_process_group("gloo")
        totals = []
        for trial in (1, 10):
            counts = {"total": 0}
            job = instep.Job({"counts": counts}, name="trial")
            for index in job.batches(range(2 + trial // 5)):
                with job.step():
                    counts["total"] += trial
                    if (rank, index, job.resumed) == (1, 3, False):
                        os.kill(os.getpid(), signal.SIGKILL)
            totals.append(counts["total"])
        return totals

    assert launch(body).results == [[2, 40]] * 2


def test_verdicts_promise_to_save_is_taken_back_if_no_rank_can_give(launch, tmp_path):
    def body(rank):
        job, optimizer = bare_job()
        for _ in job.batches(range(3)):
            with job.step():
                optimizer.step()
                # At the verdict, rank 0 may still finish its update.
                while rank == 0 and not (tmp_path / "run/verdict.json").exists():
                    time.sleep(0.01)
                raise ValueError("after the update")

    run = launch(body, run_dir=tmp_path / "run", max_restarts=0)
    assert run.verdict["culprits"] == [1] and "is saved in" in run.verdict["hint"]
    assert run.events("message")[-1]["text"].endswith("the last steps are not saved")
    assert not (run.directory / "state").exists()
