"""One verdict for the whole job, on every host."""

import json
import signal

import pytest

from verdicts import START

slow = pytest.mark.slow


def check_one_verdict(results, kind, culprits):
    """Returns the verdict, which is each host's last word."""
    told = "\n=====\n".join(result.stderr for result in results)
    assert [result.status for result in results] == [1] * len(results), told
    verdict = results[0].verdict
    assert verdict, told
    assert (verdict["kind"], verdict["culprits"]) == (kind, culprits), told
    for result in results:
        assert result.verdict == verdict, told
        assert result.stderr.count("instep: " + verdict["summary"][:40]) == 1, told
        assert result.stderr.splitlines()[-1].startswith("  Stacks and logs: instep explain "), told
    return verdict


def rows(verdict):
    return [(rank["rank"], rank["host"], rank["doing"], rank["line"]) for rank in verdict["ranks"]]


def script(hosts, body):
    """The body's first line is line 2."""
    hosts.write(f"        {START}" + body)


def test_healthy_job_with_groups_and_messages_and_a_second_world_gets_no_verdict(hosts):
    script(
        hosts,
        """
        assert (rank, size) == (int(os.environ["GROUP_RANK"]) * 2 + int(os.environ["LOCAL_RANK"]), 4)
        groups = [dist.new_group(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
        for step in range(300):
            total = torch.ones(1)
            dist.all_reduce(total, group=groups[rank // 2])
            dist.all_reduce(total, group=groups[2 + rank % 2])
            assert total.item() == 4
            # A message may be smaller than its recv.
            dist.send(torch.ones(2), rank + 2) if rank < 2 else dist.recv(torch.ones(3))
        time.sleep(0.7 if rank == 3 else 0)
        dist.broadcast(torch.ones(2, dtype=torch.int32 if rank < 2 else torch.float32), 0)
        dist.destroy_process_group()
        time.sleep(0.5 if rank == 0 else 0)
        dist.init_process_group("gloo")
        dist.barrier()
        print("done", rank)
        """,
    )
    for place, result in enumerate(hosts.run(2, ranks=2)):
        assert (result.status, result.verdict) == (0, None), result.stderr
        assert sorted(result.stdout.splitlines()) == [f"done {2 * place}", f"done {2 * place + 1}"]
        assert result.stderr.count("exchange bytes under different dtypes") == 1, result.stderr


def test_mismatch_after_many_calls_names_the_rank_and_its_host(hosts):
    script(
        hosts,
        """
        for _ in range(500):
            dist.all_reduce(torch.ones(1))
        if rank == 3:
            dist.barrier()
        dist.all_reduce(torch.ones(9))
        """,
    )
    results = hosts.run(2, ranks=2)
    verdict = check_one_verdict(results, "mismatch", [3])
    assert "call 501" in verdict["summary"]
    assert rows(verdict)[1:] == [
        (1, "host0", "all_reduce float32[9]", 6),
        (2, "host1", "all_reduce float32[9]", 6),
        (3, "host1", "barrier", 5),
    ]
    assert "ranks 0 and 1 on host0" in results[0].stderr
    assert "rank 3 on host1" in results[0].stderr


def test_exception_on_another_host_restarts_all_and_its_traceback_reaches_all(hosts):
    script(
        hosts,
        """
        dist.barrier()
        if rank == 1:
            raise ValueError("attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.barrier()
        """,
    )
    results = hosts.run(2, "--max-restarts", 1)
    verdict = check_one_verdict(results, "exception", [1])
    assert verdict["summary"] == "rank 1 raised ValueError: attempt 1"
    for result in results:
        assert "rank 1 raised ValueError: attempt 0" in result.stderr
        assert "no restart will follow, since --max-restarts is 1" in result.stderr
        evidence = json.loads((result.run_dir / "evidence.json").read_text())
        assert "ValueError: attempt 1" in evidence["ranks"][1]["traceback"]


def test_cycle_across_hosts_is_proved_and_the_ranks_can_make_a_new_group(hosts):
    script(
        hosts,
        """
        try:
            dist.recv(torch.ones(1), 1 - rank)
        except dist.DistBackendError:
            dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(2.5)
        dist.barrier()
        """,
    )
    for result in hosts.run(2):
        assert result.status == 0, result.stderr
        assert result.verdict["summary"] == "ranks 0 and 1 wait for each other"
        assert "all ranks have made a new group" in result.stderr


def test_verdict_stands_on_a_host_whose_ranks_make_a_new_group_in_vain(hosts):
    script(
        hosts,
        """
        try:
            dist.recv(torch.ones(1), 1 - rank)
        except dist.DistBackendError:
            time.sleep(600 * rank)
            dist.destroy_process_group()
        dist.init_process_group("gloo")
        """,
    )
    for result in hosts.run(2):
        assert (result.status, result.verdict["kind"]) == (1, "mismatch"), result.stderr
        assert "new group" not in result.stderr
        assert result.stderr.splitlines()[-1].startswith("  Stacks and logs: instep explain ")


FAULTS = {
    "left": ("sys.exit(0)", "exit"),  # its interpreter may still be shutting down
    "killed": ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
    "stalled": ("time.sleep(600)", "idle"),
}


@pytest.mark.parametrize("kind", ["left", pytest.param("killed", marks=slow), "stalled"])
def test_rank_that_does_not_come_is_named(hosts, kind):
    statement, doing = FAULTS[kind]
    script(
        hosts,
        f"""
        dist.barrier()
        if rank == 0:
            {statement}
        dist.barrier()
        """,
    )
    flags = ("--stall-notice", 1, "--stall-timeout", 3) if kind == "stalled" else ()
    results = hosts.run(2, *flags)
    verdict = check_one_verdict(results, kind, [0])
    culprit, waiter = rows(verdict)
    assert culprit[1] == "host0" and culprit[2].startswith(doing)
    assert waiter == (1, "host1", "barrier", 5)
    if flags:
        assert all("rank 1 has waited" in result.stderr for result in results)


def test_failure_before_any_group_ends_all_hosts(hosts):
    hosts.write("""
        import os, sys, time
        sys.exit(3) if os.environ["RANK"] == "3" else time.sleep(600)
    """)
    verdict = check_one_verdict(hosts.run(2, ranks=2), "exception", [3])
    assert verdict["summary"] == "rank 3 exited with status 3"


@slow
def test_timeout_that_the_user_set_names_the_late_rank_only(hosts):
    script(
        hosts,
        """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        if rank == 2:
            time.sleep(600)
        dist.barrier(group)
        """,
    )
    check_one_verdict(hosts.run(3), "stalled", [2])


@slow
def test_lingering_rank_ends_the_other_hosts_too(hosts):
    hosts.write("""
        import os, threading, time
        if os.environ["RANK"] == "1":
            threading.Thread(target=time.sleep, args=(600,)).start()
        else:
            time.sleep(600)
    """)
    check_one_verdict(hosts.run(2, "--stall-timeout", 2), "stalled", [1])


@slow
def test_observing_stops_nothing_until_a_rank_fails(hosts):
    script(
        hosts,
        """
        if rank == 1:
            raise ValueError("bad")
        time.sleep(600)
        """,
    )
    results = hosts.run(2, "--observe")
    assert [(result.status, result.verdict["culprits"]) for result in results] == [(1, [1])] * 2


@slow
def test_observed_host_that_was_given_up_runs_to_its_own_end(hosts):
    hosts.write("""
        import os, sys, time
        print("up", flush=True)
        while not os.path.exists("end"):
            time.sleep(0.05)
        sys.exit(int(os.environ["RANK"]))
    """)
    first, second = hosts.start(2, "--observe", "--host-timeout", 8)
    second.wait_for("up")
    second.freeze()
    first.wait_for("has not answered")
    second.thaw()
    second.wait_for("has not answered")
    (first.folder / "end").touch()
    assert first.wait().status == 0
    assert second.process.poll() is None
    (second.folder / "end").touch()
    assert second.wait().status == 1


def test_interrupt_on_one_host_ends_all(hosts):
    hosts.write("import time; print('up', flush=True); time.sleep(600)")
    first, second = hosts.start(2)
    first.wait_for("up")
    second.wait_for("up")
    second.process.send_signal(signal.SIGINT)
    results = hosts.wait()
    assert [(result.status, result.verdict) for result in results] == [(130, None)] * 2
    assert "host1 has had SIGINT" in results[0].stderr
