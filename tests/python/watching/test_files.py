"""How a run's files read, and the bounds on their size."""

import errno
import json
import random
import time
from collections import Counter
from pathlib import Path

import pytest

import harness
from instep.report import _status, _watcher
from instep.report._disk import Disk
from instep.report._history import read_history
from instep.report._screen import draw
from instep.report._status import read_status
from instep.report._tally import Tally
from instep.report._timeline import MOST_SLICES, Slice, coarsen
from instep.report._trimming import trim_events

from .commands import status_of, text_of


def survey(rank, **changes):
    """One second of a rank, as the supervisor gives it."""
    return {
        "rank": rank,
        "pid": 100 + rank,
        "state": "peers",
        "what": "DDP gradients",
        "file": "/home/someone/project/training/train.py",
        "line": 120,
        "waited": 0.01,
        "awaits": [],
        "counts": "optimizer steps",
        "step": 1_234_567,
        "idle": 0.01,
        "memory": 12 << 30,
        "on_device": False,
        "steps": 4,
        "timed": 4,
        "stepping": 1.0,
        "length": 1.0,
        "peers": 0.5,
        "data": 0.125,
    } | changes


def write_host(folder, surveys, *, run="abc", ended=None, **facts):
    folder.mkdir(parents=True)
    (folder / "instep-run.json").write_text(json.dumps({"id": run, "started": time.time()}))
    disk = Disk(folder, pytest.fail)
    watcher = _watcher.Watcher(run, disk)
    for ranks in surveys:
        watcher.add(
            {"host": "", "job": "", "generation": 0, "world_size": len(ranks), "ranks": ranks} | facts
        )
    if ended is not None:
        watcher.end(ended)
    disk.close()
    return folder


def change_status(folder, **changes):
    path = folder / "status.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drawn(status):
    return "\n".join(line.plain for line in draw(status, 80))


def test_sixty_four_ranks_fit_eighty_columns_and_a_screen(tmp_path):
    ranks = [survey(rank) for rank in range(64)]
    ranks[41] = survey(41, state="data", peers=0, data=0.9, file="/data/" + "名" * 90 + ".py", line=7)
    folder = write_host(tmp_path / "run", [ranks])
    change_status(folder, time=time.time() + 600)  # its clock is ahead of ours
    lines = text_of(tmp_path, folder).splitlines()
    assert "The others wait for rank 41, 50% of their time." in lines
    assert [line.split()[0].lstrip("*") for line in lines[-64:]] == [str(rank) for rank in range(64)]
    assert lines[-1].split()[:9] == ["63", "1234567", "4", "38%", "50%", "12%", "12.0G", "DDP", "gradients"]
    assert lines[-64 + 41].endswith("名.py:7")

    screen = draw(read_status(folder), 80, 24)
    assert len(screen) == 24 and max(line.cell_len for line in screen) <= 80
    assert any(line.plain.startswith(" *41") for line in screen) and "more ranks" in screen[-1].plain


@pytest.mark.parametrize("env", [{}, {"PYTHONIOENCODING": "ascii"}, {"FORCE_COLOR": "1", "TERM": "xterm"}])
def test_users_text_stays_text(tmp_path, env):
    text = "\x1b]0;x\x07\x9b2J[red]é\udcff"
    folder = write_host(tmp_path / "run", [[survey(0, state="raised", what=text, file=text)]], host=text)
    change_status(folder, verdict=text)
    shown = text_of(tmp_path, folder, env=env | {"COLUMNS": "200"})
    assert shown.count("?]0;x??2J[red]") == 4 and not {"\x07", "\x9b"} & set(shown)
    assert ("\x1b" in shown) == ("FORCE_COLOR" in env)


def test_hosts_of_other_launches_and_generations_are_left_out_and_silent_ones_named(tmp_path, monkeypatch):
    def host(name, rank, job="a0", generation=2):
        facts = {"host": name, "job": job, "generation": generation, "world_size": 3}
        return write_host(tmp_path / "run/hosts" / name, [[survey(rank)]], run=name, **facts)

    host("b0", 0, job="b0")
    host("a3", 1, generation=1)
    change_status(host("a1", 1), time=time.time() - 60)
    change_status(first := host("a0", 0), time=time.time() + 600)
    (tmp_path / "run/instep-run.json").touch()
    status = status_of(tmp_path, tmp_path / "run")
    assert [(rank["host"], rank["stale"]) for rank in status["ranks"]] == [("a0", False), ("a1", True)]
    assert "No news of rank 1" in drawn(status) and "The job has 3 ranks" in drawn(status)
    monkeypatch.setattr(_status, "_TIME_TO_CHANGE", 0)
    change_status(first, time=time.time() - 30)
    assert "has written nothing for" in drawn(read_status(first))


def test_file_that_changes_is_fresh_and_one_that_does_not_goes_stale_whatever_its_clock(
    tmp_path, monkeypatch
):
    folder = write_host(tmp_path / "run", [[survey(0)]])
    change_status(folder, time=time.time() - 3600)
    monkeypatch.setattr(time, "sleep", lambda _: change_status(folder, time=time.time() - 3600))
    status = read_status(folder)
    assert (status["state"], status["ranks"][0]["stale"]) == ("running", False) and status["age"] < 1

    monkeypatch.undo()
    change_status(folder, time=time.time() + 3600)
    statuses, later = _status.follow_status(folder), time.monotonic() + 60
    assert next(statuses)["state"] == "running"
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert next(statuses)["state"] == "stale"


def test_file_that_nfs_has_just_replaced_is_read_again(tmp_path, monkeypatch):
    folder, read = write_host(tmp_path / "run", [[survey(0)]]), Path.read_bytes

    def fail_once(_):
        monkeypatch.setattr(Path, "read_bytes", read)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Path, "read_bytes", fail_once)
    assert read_status(folder)["totals"]["step"] == 1_234_567


def test_verdict_in_wide_characters_is_wrapped_whole(tmp_path):
    folder = write_host(tmp_path / "run", [[survey(0)]])
    change_status(folder, verdict="rank 0 raised ValueError: " + "名前 " * 40)
    lines = draw(read_status(folder), 80)
    assert max(line.cell_len for line in lines) <= 80 and "".join(map(str, lines)).count("名前") == 40


def test_time_lost_has_a_start_in_vain_a_restart_and_the_hang_that_ended_the_run():
    tally = Tally(0)
    tally.note_restart(20)
    tally.note_survey([survey(0, counts="committed steps", step=1, steps=1, timed=0, stepping=0, idle=0)], 25)
    tally.note_survey([survey(0, counts="committed steps", step=500, idle=2)], 102)
    tally.note_restart(104)
    tally.note_survey(
        [survey(0, counts="backward passes", step=1, steps=1, timed=0, stepping=0, idle=0)], 110
    )
    tally.note_end(1910, in_verdict=True)
    assert tally.totals.lost == {"restart": 20 + 9.75, "start": 5, "failure": 1800}
    assert (tally.totals.step, tally.totals.restarts) == (500, 2)


def test_run_directory_of_the_first_release_opens(tmp_path):
    events = [
        {"time": 100.0, "event": "started", "run": "abc", "mode": "run", "processes": 2},
        {"time": 101.0, "event": "launched", "attempt": 0, "how": "cold", "pids": [7, 8]},
        {"time": 105.0, "event": "skip", "text": "rank 1 skips batch 3: x", "rank": 1, "step": 3},
        {"time": 110.0, "event": "verdict", "kind": "killed", "culprits": [1], "summary": "s", "ranks": []},
        {"time": 111.0, "event": "restarting", "attempt": 1, "reason": "restart 1"},
        {"time": 112.0, "event": "launched", "attempt": 1, "how": "warm", "pids": [9, 10]},
        {"time": 113.0, "event": "resumed", "text": "Job 1 resumed at step 9", "step": 9, "path": None},
        {"time": 120.0, "event": "ended", "status": 0},
    ]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    history = read_history(tmp_path)
    assert (history.status, history.spans, len(history.events)) == (0, {}, 8)
    assert vars(history.totals) == {"step": 9, "skips": 1, "restarts": 1, "lost": {"restart": 2}}
    assert "with status 0, after 20 s." in text_of(tmp_path, tmp_path)


@pytest.mark.parametrize("text", ["[1]", '{"time": "x"}'])
def test_damaged_status_gets_one_line(tmp_path, text):
    (tmp_path / "status.json").write_text(text)
    result = harness.run_instep(tmp_path, "status", tmp_path)
    assert result.status == 1 and "are damaged" in result.stderr and len(result.stderr.splitlines()) == 1


def test_files_that_a_crash_has_torn_are_left_out_and_top_ends_in_a_pipe(tmp_path):
    folder = write_host(tmp_path / "run\x1b[2J", [[survey(0)]], ended=1)
    (folder / "instep-run.json").write_text(json.dumps({"id": "abc", "started": time.time() - 3600}))
    (folder / "status.json").write_bytes(b"")
    (folder / "verdict.json").write_bytes(b'{"summary": "\xe5')
    with (folder / "timeline.jsonl").open("ab") as file:
        file.write(b'{"start":1\0\0\0')
    report = harness.run_instep(tmp_path, "report", folder, "-o", "-")
    assert report.status == 0 and "1,234,567" in report.stdout
    assert report.stderr.count("is damaged, and is left out") == 2 and "\x1b" not in report.stderr
    top = harness.run_instep(tmp_path, "top", folder)
    assert top.status == 1 and top.stdout.count("has written no status") == 1


def test_timeline_on_disk_is_bounded_and_keeps_its_totals(tmp_path):
    count = 3 * MOST_SLICES
    surveys = [[survey(0, step=step, stepping=40.0 if step == 5 else 1.0)] for step in range(count)]
    [spans] = read_history(write_host(tmp_path / "run", surveys, ended=0)).spans.values()
    assert len(spans) <= MOST_SLICES
    assert (sum(span.steps for span in spans), sum(span.peers for span in spans)) == (4 * count, count / 2)
    assert (max(span.slowest for span in spans), spans[-1].step) == (10, count - 1)


def test_timeline_of_weeks_keeps_an_even_grain():
    slices, now, chance = [], 0.0, random.Random(1)
    while now < 21 * 86400:
        slices.append(Slice(now, now := now + chance.uniform(1, 200), {}))
        if len(slices) > MOST_SLICES:
            slices = coarsen(slices)
            assert len(slices) < 0.75 * MOST_SLICES
    assert max(it.end - it.start for it in slices) <= now / 250
    assert (slices[0].start, slices[-1].end) == (0, now)


def test_trimmed_events_keep_verdicts_the_newest_and_a_count_of_the_rest(tmp_path):
    path, written = tmp_path / "events.jsonl", Counter()
    for number in range(20_000):
        name = (
            "started" if number == 0 else "verdict" if number % 1000 == 1 else ("skip", "message")[number % 2]
        )
        written[name] += 1
        with path.open("a") as file:
            print(json.dumps({"time": number, "event": name}), file=file)
        if number % 100 == 99:
            trim_events(path, 40_000)
            assert path.stat().st_size <= 40_000
    events = list(map(json.loads, path.read_text().splitlines()))
    [gone] = [event["counts"] for event in events if event["event"] == "trimmed"]
    assert set(gone) == {"skip", "message"} and (events[0]["time"], events[-1]["time"]) == (0, 19_999)
    assert Counter(event["event"] for event in events) + Counter(gone) == written + Counter(["trimmed"])
