"""What a verdict says and does, for faults of each kind."""

import json
import os
import signal

import pytest

from verdicts import START, both_transports, check_healthy, check_verdict, free_port

TWO = ("--nproc-per-node", 2)


def test_mismatched_calls_raise_and_exchange_no_data(instep, script):
    path = script(f"""
        {START}
        values = torch.full((100_000 + rank,), 1.0 + rank)
        try:
            dist.all_reduce(values)  # rank 0 waits here  # rank 1 waits here
        except dist.DistBackendError:
            print("untouched", values.eq(1.0 + rank).all().item())
    """)
    result = instep("run", *TWO, path)
    check_verdict(result, path, "mismatch", [])
    assert result.stdout.count("untouched True") == 2
    assert result.verdict["format"] == 1
    assert [rank["doing"] for rank in result.verdict["ranks"]] == [
        "all_reduce float32[100000]",
        "all_reduce float32[100001]",
    ]


@both_transports
def test_uneven_splits_that_do_not_fit_are_a_mismatch(run, script, transport):
    path = script(f"""
        {START}
        sent, expected = [[1, 2], [3, 4]][rank], [[1, 3], [5, 4]][rank]
        output, given = torch.zeros(sum(expected)), torch.ones(sum(sent))
        dist.all_to_all_single(output, given, expected, sent)  # rank 0 waits here  # rank 1 waits here
    """)
    result = run("--transport", transport, *TWO, path)
    check_verdict(result, path, "mismatch", [])
    assert "splits" in result.verdict["summary"]


@both_transports
def test_message_larger_than_its_recv_is_a_mismatch(run, script, transport):
    path = script(f"""
        {START}
        if rank == 0:
            dist.send(torch.ones(8), 1)  # rank 0 waits here
        else:
            dist.recv(torch.ones(4), 0)  # rank 1 waits here
    """)
    check_verdict(run("--transport", transport, *TWO, path), path, "mismatch", [])


@both_transports
def test_broadcast_of_the_same_bytes_runs_with_one_warning(run, script, transport):
    path = script(f"""
        {START}
        for _ in range(3):
            values = torch.ones(2) if rank == 0 else torch.zeros(8, dtype=torch.uint8)
            dist.broadcast(values, 0)
            assert values.view(torch.float32).tolist() == [1, 1]
        dist.all_reduce(torch.ones(1) if rank else torch.ones(()))
    """)
    result = run("--transport", transport, *TWO, path)
    assert (result.status, result.verdict) == (0, None)
    assert result.stderr.count("instep: warning") == 1
    assert "uint8[8]" in result.stderr


@both_transports
@pytest.mark.parametrize("clean_up", ["dist.destroy_process_group()", "dist.barrier()"])
def test_first_exception_is_shown_and_its_echoes_go_to_the_logs(run, script, transport, clean_up):
    path = script(f"""
        {START}
        try:
            if rank == 1:
                raise ValueError("bad batch \\x1b[2J")  # rank 1 raises here
            dist.all_reduce(torch.ones(4))  # rank 0 waits here
        finally:
            if rank == 1:
                {clean_up}
    """)
    result = run("--transport", transport, *TWO, path)
    if transport == "gloo" and result.verdict["kind"] == "mismatch" and "barrier" in clean_up:
        # Gloo aborted the process at the barrier, before the exception could surface.
        assert "ValueError" not in result.stderr
        return
    check_verdict(result, path, "exception", [1])
    assert "instep: rank 1 raised ValueError: bad batch ?[2J\n" in result.stderr
    assert "[rank0]" not in result.stderr
    assert "DistBackendError" in (result.run_dir / "logs" / "rank-0-follow-on.log").read_text()


def test_exception_before_torch_is_imported_is_named(instep, script):
    path = script(
        """
        import os, time
        if os.environ["RANK"] == "1":
            import no_such_module  # rank 1 raises here
        time.sleep(60)  # rank 0 sleeps here
        """,
        "dossier é 漢/train.py",
    )
    result = instep("run", *TWO, path)
    check_verdict(result, path, "exception", [1])
    assert "ModuleNotFoundError" in result.verdict["summary"]


@both_transports
def test_killed_rank_is_named_and_its_peers_finally_block_runs(start_instep, script, transport):
    path = script(f"""
        {START}
        if rank == 1:
            print("pid", os.getpid())
            time.sleep(60)
        try:
            print("waiting")
            dist.barrier()  # rank 0 waits here
        except dist.DistBackendError:
            print("cleaned up")
    """)
    running = start_instep("run", "--transport", transport, *TWO, path)
    running.wait_for("pid")
    running.wait_for("waiting")
    os.kill(int(running.stdout.split("pid ")[1].split()[0]), signal.SIGKILL)
    result = running.wait()
    check_verdict(result, path, "killed", [1])
    assert result.verdict["summary"] == "rank 1 was killed by SIGKILL"
    assert "cleaned up" in result.stdout


@both_transports
def test_ranks_that_make_a_new_group_after_a_verdict_go_on(run, script, transport):
    path = script(f"""
        {START}
        try:
            dist.send(torch.ones(1), 1 - rank)
        except dist.DistBackendError:
            dist.destroy_process_group()
            dist.init_process_group("gloo")
        time.sleep(2.5)
        total = torch.ones(1)
        dist.all_reduce(total)
        print("total", total.item(), file=sys.stderr)
    """)
    result = run("--transport", transport, *TWO, path)
    assert (result.status, result.verdict["kind"]) == (0, "mismatch"), result.stderr
    assert result.stderr.count("total 2.0") == 2


def test_group_can_be_destroyed_and_made_again_with_either_rank_late(run, script):
    path = script(f"""
        {START}
        for turn in range(4):
            total = torch.ones(1)
            dist.all_reduce(total, group=dist.new_group([0, 1]))
            assert total == 2
            dist.destroy_process_group()
            time.sleep(0.5 * (turn % 2 == rank))
            dist.init_process_group("gloo")
    """)
    check_healthy(run(*TWO, path))


def test_rank_0_may_finish_before_the_others_make_their_group(run, script):
    path = script(f"""
        {START}
        time.sleep(1.5 * (rank != 0))
        group = dist.new_group([1, 2])
        if rank != 0:
            dist.barrier(group)
    """)
    check_healthy(run("--nproc-per-node", 3, path))


def test_script_that_sets_its_own_port_still_meets(instep, script):
    path = script(f"""
        import os; os.environ["MASTER_PORT"] = "{free_port()}"
        {START}
        dist.barrier()
    """)
    check_healthy(instep("run", *TWO, path))


@both_transports
def test_calls_that_nobody_waits_for_are_no_fault(run, script, transport):
    path = script(f"""
        {START}
        total = torch.ones(1)
        time.sleep(0.5 * rank)
        work = dist.all_reduce(total, async_op=True)
        listening = dist.irecv(torch.ones(1), 1 - rank, tag=7)
        if rank == 1:
            work.wait()
            assert total == 2
            time.sleep(1)
        dist.destroy_process_group()
    """)
    check_healthy(run("--transport", transport, *TWO, path))


def test_rank_that_runs_too_far_ahead_waits_and_the_judge_sees_it(run, script):
    path = script(f"""
        {START}
        nothing = torch.empty(0)
        if rank == 0:
            for _ in range(200_000):
                dist.all_reduce(nothing, async_op=True)  # rank 0 waits here
            dist.send(nothing, 1)
        else:
            dist.recv(nothing, 0)  # rank 1 waits here
    """)
    result = run(*TWO, path)
    check_verdict(result, path, "mismatch", [])
    assert "too many calls open" in result.verdict["ranks"][0]["doing"]


def test_observe_prints_the_verdict_and_changes_nothing(instep, script):
    path = script(f"""
        {START}
        assert "instep-group" not in open("/proc/self/maps").read()
        dist.all_reduce(torch.ones(1, dtype=[torch.int32, torch.float32][rank]))
        time.sleep(3)
        print("went on")
    """)
    result = instep("run", "--observe", *TWO, path)
    assert (result.status, result.verdict["kind"]) == (0, "mismatch")
    assert result.stdout.count("went on") == 2


def test_verdict_reaches_the_alert_the_events_and_explain(instep, script, tmp_path):
    path = script("""
        import os, time
        def load():
            raise KeyError("missing")
        def rest():
            time.sleep(60)
        load() if os.environ["RANK"] == "1" else rest()
    """)
    alerted = tmp_path / "alerted.json"
    flags = ("--on-verdict", f"cat > {alerted}", "--run-dir", tmp_path / "a run's $dir")
    result = instep("run", *flags, *TWO, path)
    assert json.loads(alerted.read_text()) == result.verdict
    events = [json.loads(line) for line in (result.run_dir / "events.jsonl").read_text().splitlines()]
    assert [event["event"] for event in events if event["event"] != "rank_ended"] == [
        "started",
        "launched",
        "verdict",
        "ended",
    ]

    explained = instep("explain", result.stderr.split()[-1][:4])
    assert explained.status == 0
    assert "KeyError: 'missing'" in explained.stdout
    assert "line 5, in rest\n    time.sleep(60)" in explained.stdout


def test_failure_in_a_helpers_own_group_does_not_end_the_job(instep, script):
    helper = script(
        """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        raise ValueError("evaluation failed")
        """,
        "evaluate.py",
    )
    path = script(f"""
        {START}; import subprocess
        if rank == 0:
            # As after any verdict, it gets SIGTERM if its exit takes over 2 s.
            assert subprocess.run([sys.executable, "{helper}"]).returncode in (1, -15)
            time.sleep(2.5)
        dist.barrier()
    """)
    result = instep("run", *TWO, path)
    assert result.status == 0, result.stderr


def test_daemon_threads_that_outlast_their_peers_are_no_fault(instep, script):
    path = script(f"""
        {START}; import contextlib
        side = dist.new_group()
        def beat():
            with contextlib.suppress(RuntimeError):
                while True:
                    dist.all_reduce(torch.ones(1), group=side)
                    time.sleep(0.1)
        threading.Thread(target=beat, daemon=True).start()
        if rank == 1:
            threading.Thread(target=dist.recv, args=(torch.ones(1), 0), daemon=True).start()
        time.sleep(0.3)
        dist.barrier()
        time.sleep(2 * (rank == 0))
    """)
    result = instep("run", *TWO, path)
    check_healthy(result)
    assert "Traceback" not in result.stderr


def test_child_that_still_works_after_a_success_may_finish(instep, script, tmp_path):
    upload = script(
        """
        import time
        until = time.monotonic() + 2
        while time.monotonic() < until:
            pass
        open("uploaded", "w").close()
        """,
        "upload.py",
    )
    path = script(f"""
        import subprocess, sys
        subprocess.Popen([sys.executable, "{upload}"]), subprocess.Popen(["sleep", "600"])
    """)
    result = instep("run", path)
    assert (result.status, (tmp_path / "uploaded").exists()) == (0, True)
    assert "ending 1 of its processes" in result.stderr


@both_transports
def test_call_that_finishes_while_its_rank_exits_does_not_crash_it(instep, script, transport):
    path = script(f"""
        {START}
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(1.5)
        keeps_the_interpreter_shutting_down = SlowToGo()
        time.sleep(0.7 * rank)
        # Nothing else holds the tensor, so the thread that finishes the call frees it.
        dist.all_reduce(torch.ones(1), async_op=True)
    """)
    check_healthy(instep("run", "--transport", transport, *TWO, path))
