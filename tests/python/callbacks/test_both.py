"""What both callbacks promise. Steps count from 0 in a fault, and an epoch has four."""

import json
import lzma
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from callbacks.runs import HERE, KILL, NO_RESTART, RUN, SECONDS, VARIABLES, events, resumed_steps
from cluster.hosts import Hosts
from resuming.trainee import differences

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]
ROOT = Path(__file__).parents[3]


def test_a_kill_at_any_moment_loses_no_step_and_changes_no_bit(runs):
    runs.check_survives(
        {},
        ["second forward", 1, 0, KILL, 1],
        ["update", 2, 1, KILL, 3],
        ["validation", 4, 0, KILL, 4],
        ["backward", 5, 1, KILL, 5],
        ["batch end", 7, 0, KILL, 7],
        ["epoch end", 8, 1, KILL, 8],
        ["before update", 9, None, "raise", 9],
        ["validation", 12, 1, KILL, 12],
    )


def test_a_kill_in_the_first_step_the_last_or_twice_in_a_row_loses_no_step(runs, instep):
    faults = ["update", 0, 0, KILL, 1], ["forward", 1, 1, KILL, 1], ["backward", 1, 1, KILL, 1]
    result = runs.check_survives({}, *faults, ["update", 11, 0, KILL, 12])
    (ending,) = events(result, "job_ended")
    assert ending["step"] == 12 and re.search("Job 1 ended at step 12: .*4 restarts", result.stderr)
    status = json.loads(instep("status", "--json", result.run_dir).stdout)
    assert [status["totals"]["step"], *(it["step"] for it in status["ranks"])] == [12, 12, 12]


def test_a_kill_while_the_framework_saves_leaves_its_checkpoints_whole(runs):
    runs.check_survives({}, ["saving", 4, 0, KILL, 4], ["saved", 8, 0, KILL, 8], ["saved", 12, 0, KILL, 12])


def test_a_scaler_goes_on_as_it_would_have(runs):
    options = {"scaler": True, "arguments": {"max_grad_norm": 0}}
    runs.check_survives(options, ["forward", 3, 0, KILL, 3], ["backward", 6, 1, KILL, 6])
    assert runs.results("calm")[0]["scaler"]["scale"] != 2.0**100


def test_a_signal_saves_and_so_does_a_supervisor_that_gives_up(runs, instep, tmp_path):
    faults = [["forward", 2, 1, "pause"], ["validation", 8, 0, KILL]]
    options = {"calm": True, "faults": faults, "resilient": {"checkpoint_dir": "saved"}}

    running = runs.start(options)
    running.wait_for("paused", timeout=SECONDS)
    deadline = time.monotonic() + 60
    while "Step 2 (committed steps)" not in (shown := instep("status", running.run_dir).stdout):
        assert time.monotonic() < deadline, shown
    running.process.send_signal(signal.SIGTERM)
    running.wait_for("SIGTERM")
    (tmp_path / "disturbed/go").touch()
    stopped = running.wait(SECONDS)
    assert stopped.status == 128 + signal.SIGTERM and stopped.verdict is None, stopped.stderr
    assert "stopped after step 3" in stopped.stderr

    failed = runs.run(options, flags=NO_RESTART, status=1)
    assert resumed_steps(failed) == [3] and "The last committed step is saved in" in failed.stderr
    assert resumed_steps(runs.run(options)) == [8]
    runs.check_same()
    assert sorted(os.listdir(tmp_path / "saved/1"))[-3:] == [f"step-{it:08d}.pt" for it in (3, 8, 12)]


def test_early_stopping_stops_where_it_would_have(runs):
    runs.check_survives({"patience": 1}, ["validation", 8, 1, KILL, 8])
    assert runs.results("disturbed")[0]["counts"][0] == 8


def test_a_run_that_had_finished_is_not_trained_again(runs, tmp_path):
    result = runs.run({"calm": True, "after another": True, "faults": [["forward", 2, 0, KILL]]})
    assert [(it["step"], it["finished"]) for it in events(result, "resumed")] == [(12, True), (2, False)]
    assert len((tmp_path / "earlier/batches-0").read_text().splitlines()) == 21
    assert differences(runs.results("calm"), runs.results("earlier")) == []
    runs.check_same()


def test_another_number_of_ranks_goes_on_with_a_warning(runs, tmp_path):
    options = {"resilient": {"checkpoint_dir": "saved"}}
    runs.run(options | {"faults": [["forward", 2, 1, KILL]]}, flags=NO_RESTART, status=1)
    result = runs.run(options, name="alone", flags=("--nproc-per-node", 1))
    assert resumed_steps(result) == [2] and "may repeat or miss samples" in result.stderr
    assert (tmp_path / "alone/batches-0").read_text().startswith("[2, ")
    assert runs.results("alone")[0]["counts"][0] == 3 * 7


def test_ranks_on_two_hosts_lose_no_step(runs, tmp_path, guard):
    faults = [["update", 2, 0, KILL], ["validation", 8, 1, KILL]]
    with Hosts(tmp_path) as hosts:
        command = runs.command("disturbed", {"calm": True, "faults": faults})
        for result in hosts.run(2, command=command, env=VARIABLES, timeout=SECONDS):
            assert result.status == 0 and resumed_steps(result) == [3, 8], result.stderr
    runs.check_same()


def test_checkpoints_serve_when_no_rank_survives(runs, tmp_path):
    saving = {"checkpoint_dir": "saved", "checkpoint_every": 0, "keep": 99}
    result = runs.run({"calm": True, "resilient": saving, "faults": [["forward", 6, None, KILL]]})
    assert 1 <= resumed_steps(result)[0] <= 6 and events(result, "checkpoint")
    runs.check_same()
    assert torch.load(tmp_path / "saved/1/step-00000012.pt", weights_only=True)["job"]["finished"]


def test_the_first_checkpoints_that_the_callbacks_wrote_still_resume(runs, tmp_path):
    """Commit 4c7eacd saved them, with no options, after a kill in step 6. Never make them again."""
    path = tmp_path / "saved/1/step-00000006.pt"
    path.parent.mkdir(parents=True)
    path.write_bytes(lzma.decompress((HERE / f"{runs.framework}-format-1.pt.xz").read_bytes()))
    result = runs.run({"calm": True, "resilient": {"checkpoint_dir": "saved"}})
    assert resumed_steps(result) == [6] and not events(result, "warning"), result.stderr
    assert runs.batches("disturbed") == [it[11:] for it in runs.batches("calm")]
    for calm, resumed in zip(runs.results("calm"), runs.results("disturbed"), strict=True):
        assert (resumed["counts"], resumed["random"]) == (calm["counts"], calm["random"])
        # Another processor rounds otherwise, and Adam makes much of that where the gradient is nought.
        torch.testing.assert_close(
            resumed["weights"]["network.4.weight"], calm["weights"]["network.4.weight"], atol=1e-3, rtol=0
        )


def test_under_torchrun_a_checkpoint_dir_is_refused(runs, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, *runs.command("disturbed", {"resilient": {"checkpoint_dir": "saved"}})]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS)
    assert run.returncode and "Resilient cannot save to its checkpoint_dir" in run.stderr, run.stderr


@pytest.mark.parametrize("name", ["with_lightning", "with_transformers"])
def test_command_in_the_docstring_runs_the_example(instep, tmp_path, name):
    text = (ROOT / "examples/callbacks" / f"{name}.py").read_text()
    program, *words = shlex.split(re.search("Run it with: (.*)", text)[1])
    assert program == "instep"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    result = instep(*(sys.executable if it == "python" else it for it in words), timeout=SECONDS)
    assert result.status == 0 and result.verdict["kind"] == "killed", result.stderr
    assert resumed_steps(result) == [5] and re.search(r"finished after \d+ steps", result.stdout)


def test_restarts_are_forked_with_the_framework_and_know_their_rank(instep, script):
    program = """
        import os, sys
        warm = {"lightning", "transformers.trainer", "instep.lightning"} <= set(sys.modules)
        import lightning, transformers.trainer, instep.lightning
        from lightning.pytorch.utilities import rank_zero_only
        from torchmetrics.utilities import prints

        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(1)
        print(warm, os.environ["RANK"], rank_zero_only.rank, prints.rank_zero_only.rank)
    """
    result = instep(*RUN, "--max-restarts", 1, script(program), timeout=SECONDS)
    assert sorted(result.stdout.splitlines()) == ["True 0 0 0", "True 1 1 1"], result.stderr
