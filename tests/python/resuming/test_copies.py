"""Where a donor's copy goes, and how long it stays."""

import os

import pytest

from instep.launch import _memory
from instep.resuming import _copies

from .trainee import Trainee, differences


def test_copy_goes_to_disk_where_memory_has_no_room_and_no_step_is_lost(launch):
    trainee = Trainee([(step % 2, "backward", step, "SIGKILL") for step in (2, 5, 7, 10)])

    def body(rank):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] in ("1", "2", "4"):
            _copies._SPARE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return trainee()

    run, folder = launch(body), "state/world-1/1"
    assert [(event["step"], event["path"]) for event in run.events("resumed")] == [
        (2, None),
        (5, f"{run.directory}/{folder}/step-00000005.pt"),
        (7, f"{run.directory}/{folder}/step-00000007.pt"),
        (10, None),
    ]
    assert not run.events("steps_lost") and not run.events("warning")
    assert differences([it[0] for it in run.results], [it[0] for it in launch(Trainee()).results]) == []
    assert not (run.directory / "state").exists()


@pytest.mark.parametrize("names", [("max", "current"), ("limit_in_bytes", "usage_in_bytes")])
def test_room_in_a_cgroup_counts_its_cached_files(tmp_path, names):
    for name, text in zip((*names, "stat"), (1000, 900, "active_file 20\ninactive_file 3"), strict=True):
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    assert _memory._room_in(tmp_path) == 123
    (tmp_path / f"memory.{names[0]}").write_text("max\n")
    assert _memory._room_in(tmp_path) > 2**60


def test_large_copy_stays_until_every_rank_has_a_newer_step(launch):
    def body(rank):
        _copies.KEPT_BYTES = 0
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        in_first_step = (1, "optimizer", 2, "SIGKILL") if rank else (0, "after_step", 3, "SIGKILL")
        faults = [(1, "forward", 2, "SIGKILL"), in_first_step, ("all", "after_step", 4, "SIGKILL")]
        return attempt, Trainee(faults, epochs=1)()[0]["steps"]

    run = launch(body)
    assert run.results == [(3, 4)] * 2
    # In the end it has been dropped, to free its memory.
    assert [event["steps"] for event in run.events("steps_lost")] == [1, 4]
