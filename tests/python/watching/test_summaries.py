"""A Job's last line, and its events in Python's log."""

import logging
import re

import pytest
import torch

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
    assert "INFO:instep:Job sums resumed at step" in (tmp_path / "0.log").read_text()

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
