"""Where a run's files go, and how `instep explain` finds them."""

import shutil
import stat
from pathlib import Path

import pytest

from instep.launch import _runs
from instep.launch._messages import LaunchError, UsageError
from instep.launch._runs import find_run, new_run

SUCCEED = ["--no-python", "true"]


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def die(script):
    return script("import os; print(os.environ['INSTEP_RUN_ID']); os.kill(os.getpid(), 9)")


def mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def test_run_directory_is_private(instep, tmp_path):
    default = instep("run", *SUCCEED).run_dir
    assert default.parent == tmp_path / "state/instep/runs"
    assert instep("run", "--run-dir", "a/b", *SUCCEED).run_dir == tmp_path / "a/b"
    assert mode(default) == mode(tmp_path / "a/b") == 0o700
    assert (default / "events.jsonl").exists()


def test_reused_directory_keeps_the_users_files_and_sets_the_old_verdict_aside(instep, tmp_path, script, die):
    notes = script("mine", "out/logs/notes.txt")
    (tmp_path / "out").chmod(0o755)
    first = instep("run", "--run-dir", "out", "--tee", 2, die)
    second = instep("run", "--run-dir", "out", *SUCCEED)
    assert first.verdict["kind"] == "killed"
    assert (second.status, second.run_dir, second.verdict) == (0, tmp_path / "out", None)
    assert notes.read_text() == "mine" and mode(tmp_path / "out") == 0o755
    assert not (tmp_path / "out/evidence.json").exists()
    old, new = instep("explain", first.stdout.strip()).stdout, instep("explain").stdout
    assert first.verdict["summary"] in old and "stderr.log" in old
    assert "no verdict" in new and "stderr.log" not in new


def test_verdict_of_unknown_origin_is_moved_and_not_lost(instep, tmp_path, script):
    script("{}", "out/verdict.json")
    result = instep("run", "--run-dir", "out", *SUCCEED)
    assert result.verdict is None and "moved verdict.json" in result.stderr
    assert [path.read_text() for path in tmp_path.glob("out/earlier/*/verdict.json")] == ["{}"]


def test_directory_of_a_live_run_is_refused(instep, start_instep, tmp_path):
    live = start_instep("run", "--run-dir", "out", "--no-python", "sh", "-c", "echo ready; exec sleep 60")
    live.wait_for("ready")
    result = instep("run", "--run-dir", "out", *SUCCEED)
    assert result.status == 1 and "a live run is using" in result.stderr
    assert live.run_dir == tmp_path / "out"


def test_unusable_state_home_asks_for_run_dir_which_then_works(instep, script):
    variables = {"XDG_STATE_HOME": script("", "a-file")}
    refused = instep("run", *SUCCEED, env=variables)
    assert refused.status == 1 and "--run-dir" in refused.stderr and refused.stderr.count("\n") == 1
    assert instep("run", "--run-dir", "out", *SUCCEED, env=variables).status == 0


def test_run_is_found_by_id_prefix_directory_or_as_the_latest(tmp_path, monkeypatch):
    with pytest.raises(LaunchError, match="no run in"):
        find_run(None)
    ids = iter(["ab120000", "ab340000", "0c560000"])
    monkeypatch.setattr(_runs, "_unused_id", lambda: next(ids))
    with new_run(None) as first, new_run(tmp_path / "chosen") as second, new_run(None) as third:
        pass
    assert find_run("ab120000") == find_run("ab1") == find_run(str(first.directory)) == first.directory
    assert find_run("ab3") == second.directory == tmp_path / "chosen"
    assert find_run(None) == third.directory
    with pytest.raises(UsageError, match="ab120000, ab340000"):
        find_run("ab")


def test_id_of_a_deleted_run_does_not_lead_to_its_successor(tmp_path):
    with new_run(tmp_path / "out") as deleted:
        shutil.rmtree(tmp_path / "out")
    with new_run(tmp_path / "out") as successor:
        assert find_run(successor.id) == tmp_path / "out"
    with pytest.raises(UsageError, match="no run id"):
        find_run(deleted.id)
