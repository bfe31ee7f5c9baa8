"""`instep demo`, run as a new user would."""

import json
import re
import signal
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(300)


def results(accuracy: float, calm: str, faults: str) -> str:
    """Shell commands that leave what the training script would."""
    return "\n".join(
        f"echo '{json.dumps({'accuracy': accuracy, 'weights': weights})}' > {name}.json"
        for name, weights in (("calm", calm), ("faults", faults))
    )


@pytest.fixture
def folders(tmp_path: Path) -> tuple[Path, Path]:
    """An empty working directory, and an empty one for temporary files."""
    here, temporary = tmp_path / "here", tmp_path / "temporary"
    here.mkdir()
    temporary.mkdir()
    return here, temporary


def test_demo_trains_through_faults_then_shows_a_verdict_and_leaves_nothing_behind(instep, folders):
    here, temporary = folders
    # Settings for the user's own jobs must not reach the demo's.
    result = instep("demo", cwd=here, env={"TMPDIR": temporary, "INSTEP_OBSERVE": "1"}, timeout=280)

    assert result.status == 0, result.stderr
    calm, accuracy = re.findall(r"accuracy ([\d.]+)% on 360 held-out images", result.stdout)
    assert float(accuracy) >= 97 and accuracy == calm
    losses = re.findall(r"step +\d+, loss [\d.]+", result.stdout)
    assert len(losses) == 12 and losses[:6] == losses[6:]
    assert len(re.findall(r"rank 1 skips batch 10 in epoch 2: .*can't allocate memory", result.stderr)) == 1
    assert re.search(r"rank 1 was killed by SIGKILL", result.stderr)
    assert "resumed at step 100" in result.stderr
    assert "The weights are the same as the calm run's" in result.stdout
    assert "\x1b" not in result.stdout
    assert re.search(r"rank 0 +all_reduce .*mismatch\.py:\d+ +loss\.backward\(\)", result.stderr)
    assert re.search(r"rank 1 +barrier .*mismatch\.py:\d+ +dist\.barrier\(\)", result.stderr)
    assert not list(here.iterdir())
    assert not list(temporary.glob("instep-*"))

    *_, run_id = re.findall(r"instep explain (\w+)", result.stderr)
    explained = instep("explain", run_id)
    assert "loss.backward()" in explained.stdout, explained.stderr


@pytest.mark.parametrize(
    ("rank_does", "complaint"),
    [
        ("exit 3", "training ended with status 1"),
        (results(0.969, "00ff", "00ff"), "reached 96.9%, short of 97%"),
        (results(0.99, "00ff", "00fe"), "ended with other weights than its calm run"),
        (results(0.99, "00ff", "00ff"), "planted mismatch was not found"),
    ],
)
def test_demo_fails_when_a_script_does_not_end_as_it_should(instep, script, rank_does, complaint):
    python = script(f"#!/bin/sh\n{rank_does}\n", name="python")
    python.chmod(0o755)
    result = instep("demo", env={"PYTHON_EXEC": python})
    assert result.status == 1
    assert complaint in result.stderr


def test_stopped_demo_stops_its_ranks_and_removes_its_files(start_instep, script, folders):
    here, temporary = folders
    python = script("#!/bin/sh\necho rank is up\nexec sleep 600\n", name="python")
    python.chmod(0o755)
    demo = start_instep("demo", cwd=here, env={"PYTHON_EXEC": python, "TMPDIR": temporary})
    demo.wait_for("rank is up", count=2)
    assert list(temporary.glob("instep-demo-*"))

    demo.process.send_signal(signal.SIGTERM)
    assert demo.wait().status == 128 + signal.SIGTERM
    assert not list(temporary.glob("instep-*"))
