"""A Job's last line, and its events in Python's log."""

import logging
import re

import pytest
import torch

import harness
import instep as package
from instep.report._history import read_history

from .commands import events_of, text_of


def test_summary_counts_the_skips_and_restarts_of_all_attempts(instep, script, tmp_path):
    training = script("""
        import logging, os, signal, time, torch, torch.distributed as dist, instep
        dist.init_process_group("gloo")
        rank, first = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        handlers = logging.StreamHandler(), logging.FileHandler(f"{rank}.log")
        logging.basicConfig(level="INFO", handlers=handlers)
        job = instep.Job({"counts": {}}, name="sums")
        for index in job.batches(range(30)):
            with job.step() as step:
                time.sleep(0.01)
                if rank == 1 and index == 5:
                    time.sleep(0.5)
                    step.skip("bad \\x1b[2J batch")
                if rank == 1 and index == 20 and first:
                    os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = instep("run", "--nproc-per-node", 2, training, timeout=150)
    assert result.status == 0, result.stderr
    last = result.stderr.splitlines()[-1]
    assert re.fullmatch(r"instep: Job sums ended at step 30: 1 skip, 1 restart, [\d.]+ s lost", last)
    assert result.stderr.count("skips batch 5") == result.stderr.count("ended at step") == 1
    assert "\x1b" not in result.stderr
    assert "WARNING:instep:rank 1 skips batch 5: bad ?[2J batch\n" in (tmp_path / "1.log").read_text()
    logs = [(tmp_path / f"{rank}.log").read_text() for rank in (0, 1)]
    assert "INFO:instep:Job sums resumed at step" in logs[0]
    assert logs[0].endswith(f"INFO:instep:{last.removeprefix('instep: ')}\n")
    assert logs[0].count("ERROR:instep:rank 1 was killed by SIGKILL") == 1
    for log in logs:
        assert log.count("WARNING:instep:starting again: restart 1 (rank 1 was killed by SIGKILL") == 1
    assert result.stderr.count("starting again") == 1

    totals, [ended] = read_history(result.run_dir).totals, events_of(result.run_dir, "job_ended")
    assert (totals.step, totals.skips, totals.restarts) == (30, 1, 1)
    assert totals.lost["skip"] > 0.3 and ended["lost"] == pytest.approx(totals.seconds_lost)
    [verdict], [resumed] = events_of(result.run_dir, "verdict"), events_of(result.run_dir, "resumed")
    assert resumed["time"] - verdict["time"] - 0.3 < totals.lost["restart"] < result.seconds
    assert "Step 30 (committed steps): 1 skip, 1 restart" in text_of(tmp_path, result.run_dir)


@pytest.mark.slow
def test_verdict_stays_the_last_word(instep, script):
    training = script("""
        import os, time, torch.distributed as dist, instep
        dist.init_process_group("gloo")
        job = instep.Job({"counts": {}})
        for _ in job.batches(range(3)):
            with job.step(): pass
        assert dist.get_rank() == 0
        while not os.path.exists("out/verdict.json"): time.sleep(0.01)
    """)
    result = instep(
        "run", "--nproc-per-node", 2, "--max-restarts", 0, "--run-dir", "out", training, timeout=150
    )
    assert result.verdict["culprits"] == [1] and events_of(result.run_dir, "job_ended")
    assert result.stderr.splitlines()[-1].startswith("  Stacks and logs")


def test_caller_of_spawn_and_its_ranks_log_the_verdict_and_print_it_once(script, tmp_path, guard):
    caller = script("""
        import logging, instep
        def train(rank):
            import torch.distributed as dist
            dist.init_process_group("gloo")
            logging.basicConfig(filename=f"{rank}.log", filemode="w")
            assert rank == 0, "bad \\x1b[2J batch"
            dist.barrier()
        if __name__ == "__main__":
            import rich.console, rich.logging
            terminal = rich.logging.RichHandler(console=rich.console.Console(stderr=True))
            broken = logging.Handler()  # its `emit` raises
            logging.raiseExceptions = False
            handlers = broken, logging.StreamHandler(), terminal, logging.FileHandler("caller.log")
            logging.basicConfig(format="%(levelname)s %(event)s %(message)s", handlers=handlers)
            try:
                instep.spawn(train, nprocs=2)
            except instep.JobFailed:
                pass
    """)
    result = harness.Running(tmp_path, program=[str(caller)]).wait(150)
    summary = "rank 1 raised AssertionError: bad ?[2J batch"
    assert result.status == 0 and result.stderr.count("rank 1 raised") == 1, result.stderr
    assert (tmp_path / "caller.log").read_text().startswith(f"ERROR verdict {summary}")
    for rank in (0, 1):
        assert (tmp_path / f"{rank}.log").read_text().count(f"ERROR:instep:{summary}") == 1


@pytest.mark.slow
def test_thread_that_logs_serves_a_rank_that_hangs_and_delays_no_verdict(instep, script, tmp_path):
    training = script("""
        import logging, os, time, torch, torch.distributed as dist
        logging.basicConfig(filename=f"{os.environ['RANK']}.log", filemode="w")
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dist.recv(torch.ones(1), 1 - rank) if rank < 2 else time.sleep(600)
    """)
    result = instep("run", "--nproc-per-node", 3, training, timeout=150)
    assert result.verdict["kind"] == "mismatch"
    for rank in range(3):
        assert (tmp_path / f"{rank}.log").read_text().count(f"ERROR:instep:{result.verdict['summary']}") == 1


@pytest.mark.slow
def test_summary_at_exit_is_logged_and_the_thread_holds_nothing_up(instep, script, tmp_path):
    training = script("""
        import atexit, logging, threading, instep
        logging.basicConfig(filename="0.log", filemode="w", level="INFO")
        job = instep.Job({"counts": {}})
        for _ in job.batches(range(3)):
            with job.step(): pass
        (idle := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        atexit.register(idle.join)
    """)
    assert instep("run", training, timeout=150).status == 0
    assert "Job 1 ended at step 3: 0 skips, 0 restarts, no time lost\n" in (tmp_path / "0.log").read_text()


def test_job_without_a_supervisor_sums_up_and_logs(capsys, caplog):
    caplog.set_level(logging.INFO, "instep")
    job = package.Job({"model": torch.nn.Linear(1, 1)}, name="alone")
    capsys.readouterr()
    caplog.clear()
    for epoch in job.epochs(2):
        for index in job.batches(range(3)):
            with job.step() as step:
                if (epoch, index) == (1, 1):
                    step.skip("100%s")
    skip, summary = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"instep: Job alone ended at step 5: 1 skip, [\d.]+ s lost", summary)
    assert [f"instep: {message}" for message in caplog.messages] == [skip, summary]
    assert [(it.event, it.levelname) for it in caplog.records] == [("skip", "WARNING"), ("job_ended", "INFO")]
    assert caplog.records[0].details["batch"] == 1
