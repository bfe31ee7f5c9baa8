"""Old run directories."""

import os

from instep.launch._pruning import prune_old_runs
from instep.launch._runs import STATE, new_run


def test_oldest_runs_go_unless_they_are_live_hold_state_or_are_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = tmp_path / "instep/runs"

    def finished(chosen=None):
        with new_run(chosen) as run:
            return run

    with new_run(None) as live:
        holding, chosen, old, new = finished(), finished(tmp_path / "mine"), finished(), finished()
        (holding.directory / STATE).mkdir()
        (folder / "deadbeef").mkdir()
        names = ["deadbeef", *(run.id for run in (live, holding, chosen, old, new))]
        for age, name in enumerate(names):
            os.utime(folder / name, (age, age), follow_symlinks=False)
        prune_old_runs(kept=1)
    assert set(os.listdir(folder)) == {"deadbeef", live.id, holding.id, new.id}
    assert os.listdir(tmp_path / "mine")
