"""Waits: which are proof of a hang, and which only get a notice and the stall timeout."""

import os
import signal
import time

import pytest

from verdicts import START, both_transports, check_healthy, check_verdict

TWO = ("--nproc-per-node", 2)


@both_transports
def test_cycle_across_groups_through_ddps_wait_is_proved(run, script, transport):
    path = script(f"""
        {START}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        other = dist.new_group([0, 1])
        if rank == 0:
            model(torch.ones(2)).sum().backward()  # rank 0 waits here
        else:
            dist.barrier(other)  # rank 1 waits here
    """)
    check_verdict(run("--transport", transport, *TWO, path), path, "mismatch", [])


def test_cycle_that_another_thread_ends_gets_only_a_notice(run, script):
    path = script(f"""
        {START}
        if rank == 0:
            threading.Timer(2, dist.send, (torch.ones(1), 1)).start()
        dist.recv(torch.ones(1), 1 - rank)
        if rank == 1:
            dist.send(torch.ones(1), 0)
    """)
    result = run(*TWO, path)
    assert (result.status, result.verdict) == (0, None), result.stderr
    assert "Another thread of rank 0 may still make the call" in result.stderr


@both_transports
def test_timeout_that_the_program_catches_is_no_fault(run, script, transport):
    path = script(f"""
        {START}
        from datetime import timedelta
        group = dist.new_group([0, 1], timeout=timedelta(seconds=1))
        if rank == 0:
            try:
                dist.barrier(group)
            except RuntimeError:
                print("timed out")
        dist.barrier()
    """)
    result = run("--transport", transport, *TWO, path)
    assert (result.status, result.verdict, result.stdout.count("timed out")) == (0, None, 1), result.stderr


@both_transports
def test_timeout_that_the_user_set_blames_the_awaited_rank(run, script, transport):
    path = script(f"""
        {START}
        from datetime import timedelta
        group = dist.new_group([0, 1], timeout=timedelta(seconds=1))
        while rank == 1: pass  # rank 1 stalls here
        dist.barrier(group)  # rank 0 waits here
    """)
    check_verdict(run("--transport", transport, *TWO, path), path, "stalled", [1])


@pytest.mark.parametrize(
    ("stall", "doing"),
    [
        ("ctypes.PyDLL(None).sleep(600)", "idle"),  # PyDLL keeps the GIL
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped by a signal"),
    ],
)
def test_stalled_rank_gets_a_notice_and_then_a_verdict_with_its_line(run, script, stall, doing):
    path = script(f"""
        {START}; import ctypes, signal
        if rank == 1:
            {stall}  # rank 1 stalls here
        dist.barrier()  # rank 0 waits here
    """)
    result = run("--stall-notice", 0.5, "--stall-timeout", 2.5, *TWO, path)
    check_verdict(result, path, "stalled", [1])
    assert result.verdict["ranks"][1]["doing"] == doing
    assert 1 <= result.stderr.count("instep: rank 0 has waited") <= 2


def test_rank_at_a_breakpoint_is_not_stalled(start_instep, script):
    path = script(f"""
        {START}
        if rank == 1:
            breakpoint()
            time.sleep(1.2)  # the time at the breakpoint must not count afterwards either
        dist.barrier()
    """)
    keys, keyboard = os.pipe()
    with open(keys) as stdin, open(keyboard, "w") as typed:
        running = start_instep("run", "--stall-notice", 4, "--stall-timeout", 3, *TWO, path, stdin=stdin)
        running.wait_for("rank 0 has waited")
        print("continue", file=typed, flush=True)
        result = running.wait()
    assert (result.status, result.verdict) == (0, None), result.stderr


def test_time_in_which_the_job_was_frozen_does_not_count(start_instep, script):
    path = script(f"""
        {START}
        dist.barrier()
        print("ready")
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        dist.barrier()
    """)
    running = start_instep("run", "--stall-timeout", 3, *TWO, path)
    running.wait_for("ready", count=2)
    time.sleep(0.3)
    job = running.processes()
    for pid in job:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(4)
    for pid in job:
        os.kill(pid, signal.SIGCONT)
    time.sleep(0.3)
    path.with_name("go").touch()
    check_healthy(running.wait())


def test_wait_on_a_future_has_the_stall_timeout(run, script):
    path = script(f"""
        {START}
        time.sleep(600 * rank)  # rank 1 stalls here
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()  # rank 0 waits here
    """)
    check_verdict(run("--stall-timeout", 1, *TWO, path), path, "stalled", [1])
