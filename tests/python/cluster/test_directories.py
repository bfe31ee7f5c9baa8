"""Run directories and frozen source: on a disk that hosts share, and after Slurm has requeued a job."""

import os
import shutil

import pytest

import harness
from instep.launch._messages import LaunchError
from instep.launch._pruning import prune_old_runs
from instep.launch._requeue import Lineage
from instep.launch._runs import find_run, new_run
from instep.source._digest import source_terms
from instep.source._freeze import freeze
from instep.source._origin import take_up
from instep.source._reader import source_line


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_hosts_share_a_directory_that_no_other_run_can_take(tmp_path):
    shared = tmp_path / "out"
    with new_run(shared, "a") as first, new_run(shared, "a") as namesake, new_run(shared, "b") as last:
        assert [run.directory.name for run in (first, namesake, last)] == ["a", "a+2", "b"]
        assert first.shared == last.shared == shared
        assert find_run(first.id) == shared / "hosts/a" and find_run(str(shared)) == shared / "hosts/b"
        with pytest.raises(LaunchError, match="a live run is using"), new_run(shared):
            pass
    with new_run(shared), pytest.raises(LaunchError, match="a live run is using"), new_run(shared, "a"):
        pass
    assert find_run(str(shared)) == shared


def test_explain_passes_over_a_host_that_was_lost(tmp_path):
    with new_run(tmp_path / "out", "survivor") as survivor, new_run(tmp_path / "out", "lost") as lost:
        events = survivor.directory / "events.jsonl"
        events.touch()
        os.utime(events, (lost.started + 1,) * 2)
    assert find_run(None) == find_run(str(tmp_path / "out")) == survivor.directory


@pytest.mark.parametrize("command", [["run"], ["run", "--run-dir", "out"], ["watch", "python"]], ids=" ".join)
def test_requeue_keeps_the_directory_and_the_source(instep, script, command):
    def launch(text, job, restarts):
        script(f"print({text!r})")
        variables = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}
        return instep(*command, "train.py", env=variables)

    first, requeued, other = launch("old", "7", None), launch("new", "7", "1"), launch("new", "8", "1")
    assert [result.stdout for result in (first, requeued, other)] == ["old\n", "old\n", "new\n"]
    assert requeued.run_dir == first.run_dir and "keeps the source" in requeued.stderr
    assert (other.run_dir == first.run_dir) == ("--run-dir" in command) and other.stderr == ""


def test_command_that_a_job_runs_twice_gets_neither_the_others_source_nor_its_state(instep, script, tmp_path):
    def launch(text, restarts):
        script(f"print({text!r})")
        return instep("run", "train.py", env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts})

    results = [launch("a", None), launch("b", None), launch("c", "1")]
    assert [result.stdout for result in results] == ["a\n", "b\n", "c\n"]
    assert len({result.run_dir for result in results}) == 3
    assert "runs the same command more than once" in results[2].stderr
    prune_old_runs(kept=0)
    assert not results[0].run_dir.exists()


def test_host_that_is_new_after_a_requeue_takes_anothers_source(tmp_path, script):
    main, shared = script("old = 1", "project/train.py"), tmp_path / "out"
    freeze(shared / "hosts/a", [], main, Lineage("job", 0, ""))
    main.write_text("new = 1")
    assert take_up(shared / "hosts/b", shared, Lineage("another job", 1, "")) is None
    variables = take_up(shared / "hosts/b", shared, Lineage("job", 1, ""))
    shutil.rmtree(shared / "hosts/a")
    assert source_line(variables, str(main), 1) == "old = 1"


def test_sources_hash_covers_what_can_be_imported_wherever_the_project_lies(tmp_path):
    usual = {"train.py": "import kit, plain.tool", "kit/__init__.py": "", "kit/a.py": "", "plain/tool.py": ""}

    def hash_of(place, changes):
        for name, text in (usual | changes).items():
            harness.write_script(tmp_path / place, text, name)
        return source_terms(freeze(tmp_path / f"{place}-run", [], tmp_path / place / "train.py"))

    first = hash_of("first", {})
    assert hash_of("elsewhere", {"outputs/1/train.py": "a copy that an earlier run made"}) == first
    for number, name in enumerate(["train.py", "kit/a.py", "kit/b.py", "plain/tool.py"]):
        assert hash_of(f"edited{number}", {name: usual.get(name, "") + "\n# edited"}) != first
    listed = (tmp_path / "first-run/frozen-source/digests.txt").read_text().split()[1::2]
    assert listed == sorted(usual)
