"""Checkpoints on disk. Most of these need no more than a world of one, in this process."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import instep
from harness import eventually

from .trainee import Trainee, differences

FORMAT_1 = Path(__file__).with_name("format-1.pt")


@pytest.fixture(autouse=True)
def own_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (1, 2, 10, 15)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


class Small:
    def __init__(self, folder, width=2, optimizer=torch.optim.Adam, counts=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
        self.optimizer = optimizer(self.model.parameters(), lr=0.1)
        self.counts = counts or {"best": 0}
        state = {"model": self.model, "optimizer": self.optimizer, "counts": self.counts}
        self.job = instep.Job(state, **{"name": "small", "checkpoint_dir": folder} | options)

    def train(self, epochs, after_epoch=lambda: None):
        for _ in self.job.epochs(epochs):
            for _ in self.job.batches(range(2)):
                with self.job.step():
                    self.optimizer.zero_grad()
                    self.model(torch.randn(4, 2)).sin().sum().backward()
                    self.optimizer.step()
            after_epoch()
        return self

    def finish(self, epochs):
        self.train(epochs, self.job.save).job._progress.custody.saver.wait()
        return self


def files_in(folder):
    return sorted(path.name for path in (folder / "small").iterdir() if path.name != ".lock")


def test_finished_job_yields_nothing_and_more_epochs_extend_it(tmp_path, capsys):
    first = Small(tmp_path).finish(2)
    again = Small(tmp_path)
    assert (again.job.resumed, again.job.id, again.job.step_count) == (True, first.job.id, 4)
    assert "already finished, at step 4" in capsys.readouterr().err
    assert not list(again.job.epochs(2))
    longer, straight = Small(tmp_path).finish(3), Small(tmp_path / "other").finish(3)
    assert not straight.job.resumed and straight.job.id != first.job.id
    assert differences(longer.model.state_dict(), straight.model.state_dict()) == []


def test_stopped_job_is_not_extended(tmp_path):
    stopped = Small(tmp_path)
    stopped.train(5, stopped.job.stop).job._progress.custody.saver.wait()
    assert Small(tmp_path).train(9).job.step_count == 2


def test_newest_stay_and_a_named_one_is_never_pruned(tmp_path):
    small = Small(tmp_path, keep=2)
    small.train(1)
    small.counts["best"] = 7
    best = small.job.save("best")
    small.finish(4)
    assert files_in(tmp_path) == ["best.pt", "step-00000006.pt", "step-00000008.pt"]
    assert torch.load(best, weights_only=True)["state"]["counts"] == {"best": 7}


def test_checkpoints_come_by_the_clock(tmp_path):
    for every in (0.2, 600):
        small = Small(tmp_path / str(every), checkpoint_every=every, keep=99).train(
            3, lambda: time.sleep(0.3)
        )
        small.job._progress.custody.saver.wait()
    assert files_in(tmp_path / "600") == ["step-00000006.pt"]
    assert len(files_in(tmp_path / "0.2")) > 1


def test_keys_lose_their_wrappers_but_not_the_users_own_module(tmp_path):
    inner = nn.ModuleDict({"module": nn.Linear(1, 1)})
    model = torch.compile(nn.DataParallel(inner))
    job = instep.Job({"model": model}, name="small", checkpoint_dir=tmp_path)
    path = job.save()
    eventually(path.exists)
    inner.load_state_dict(torch.load(path, weights_only=True)["state"]["model"])
    assert instep.Job({"model": inner}, name="small", checkpoint_dir=tmp_path).resumed


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weight = torch.load(path)["state"]["model"]["0.weight"].numpy().tobytes()
    data[data.index(weight)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [flip_a_weight, lambda path: os.truncate(path, 999), lambda path: os.truncate(path, 0)]
)
def test_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, capsys, damage):
    calm = Small(tmp_path).finish(2)
    damage(tmp_path / "small/step-00000004.pt")
    resumed = Small(tmp_path)
    assert resumed.job.step_count == 2
    assert "step-00000004.pt is damaged" in capsys.readouterr().err
    assert differences(resumed.finish(2).model.state_dict(), calm.model.state_dict()) == []
    for name in files_in(tmp_path):
        damage(tmp_path / "small" / name)
    with pytest.raises(RuntimeError, match=r"every checkpoint in .* is damaged"):
        Small(tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"width": 3}, r"model.0.weight has shape \[3, 2\], but \[2, 2\] there"),
        ({"optimizer": torch.optim.SGD}, "another kind of optimizer"),
        (
            {"config": {"rate": 2, "new": 1}},
            r"config\['rate'\] is 2, but 1 there; config\['new'\] is 1, but not set",
        ),
    ],
)
def test_checkpoint_that_does_not_fit_is_refused_and_left_alone(tmp_path, change, reason):
    Small(tmp_path, config={"rate": 1}).finish(1)
    before = (tmp_path / "small/step-00000002.pt").read_bytes()
    with pytest.raises(RuntimeError, match=reason):
        Small(tmp_path, **{"config": {"rate": 1}} | change)
    assert (tmp_path / "small/step-00000002.pt").read_bytes() == before


def test_config_is_compared_by_every_element_of_the_tensors_that_it_holds(tmp_path):
    def config(middle):
        weights = torch.ones(5000)
        weights[0], weights[2500] = float("nan"), middle
        return {"classes": {"weights": [weights], "missing": float("nan")}}

    Small(tmp_path, config=config(2)).finish(1)
    assert Small(tmp_path, config=config(2)).job.step_count == 2
    with pytest.raises(RuntimeError, match=r"config\['classes'\] is"):
        Small(tmp_path, config=config(3))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda it: it["job"].pop("epoch"), "its job.epoch is missing"),
        (lambda it: it["ranks"][0].update(place=(None, "3")), "its ranks.0.place is missing or is not"),
        (lambda it: it["ranks"].clear(), "it has no ranks"),
        (lambda it: it["state"].pop("counts"), "its state lacks counts"),
        (
            lambda it: it.update(
                shards={"suffix": ".00000000.dcp", "files": {"../x": (0, 0)}, "entries": [], "tensors": {}}
            ),
            "its shards.files.../x is missing or is not",
        ),
    ],
)
def test_checkpoint_with_sound_checksums_and_a_wrong_key_is_damaged(tmp_path, capsys, edit, reason):
    Small(tmp_path).finish(2)
    edit(saved := torch.load(path := tmp_path / "small/step-00000004.pt"))
    torch.save(saved, path)
    assert Small(tmp_path).job.step_count == 2
    assert f"is damaged, and is passed over: {reason}" in capsys.readouterr().err


def test_checkpoint_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "small").mkdir()
    torch.save({"format": 4}, tmp_path / "small/step-00000001.pt")
    with pytest.raises(RuntimeError, match="has format 4"):
        Small(tmp_path)


def test_checkpoint_of_format_1_resumes_in_mid_epoch(tmp_path):
    """It was saved after step 3 of `Small`."""
    (tmp_path / "small").mkdir()
    shutil.copy(FORMAT_1, tmp_path / "small/step-00000003.pt")
    resumed = Small(tmp_path)
    assert (resumed.job.step_count, resumed.counts) == (3, {"best": 0})
    expected = Small(tmp_path / "other").finish(3).model.state_dict()
    # Not bit for bit, since another processor may have written it. The first bias has no true gradient.
    for key in ("0.weight", "1.weight", "1.bias", "1.running_var", "1.num_batches_tracked"):
        torch.testing.assert_close(
            resumed.finish(3).model.state_dict()[key], expected[key], atol=1e-4, rtol=0
        )


def test_value_that_could_not_be_loaded_is_refused_by_its_key(tmp_path):
    with pytest.raises(RuntimeError, match=r"state\['counts'\]\['best'\] is of type numpy.float64"):
        Small(tmp_path, counts={"best": numpy.float64(1)})
    small = Small(tmp_path)
    small.optimizer.param_groups[0]["lr"] = numpy.float64(0.5)
    small.finish(1).counts["best"] = [numpy.int64(1)]
    with pytest.raises(RuntimeError, match=r"state\['counts'\]\['best'\]\[0\]"):
        small.job.save()
    assert Small(tmp_path).optimizer.param_groups[0]["lr"] == 0.5


def test_disk_that_takes_no_more_is_reported_and_training_goes_on(tmp_path, capsys):
    small = Small(tmp_path, keep=1).finish(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        small.finish(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save step 4" in (errors := capsys.readouterr().err) and "File too large" in errors
    assert (small.job.step_count, files_in(tmp_path)) == (4, ["step-00000002.pt"])


def test_second_live_job_on_a_folder_is_refused(tmp_path):
    (tmp_path / "small").mkdir()
    hold = "import fcntl, sys; fcntl.lockf(it := open(sys.argv[1], 'w'), fcntl.LOCK_EX); input('held\\n')"
    command = [sys.executable, "-c", hold, tmp_path / "small/.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(RuntimeError, match="another live job"):
            Small(tmp_path)
        other.communicate(b"\n", timeout=30)
    assert not Small(tmp_path).job.resumed


def test_relaunch_with_another_random_state_warns(tmp_path, capsys):
    Small(tmp_path).finish(1)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "counts": {}}
    instep.Job(state, name="small", checkpoint_dir=tmp_path)
    assert "random state at Job(...) is not the first launch's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"name": "../up"}, "name must be a file name"),
        ({"keep": 0}, "keep must be at least 1"),
        ({"checkpoint_every": -1}, "checkpoint_every must be at least 0"),
        ({"config": {"path": object()}}, r"config\['path'\]"),
        ({"checkpoint_dir": "/proc/none"}, "cannot keep checkpoints in /proc/none"),
    ],
)
def test_bad_settings_are_named(tmp_path, options, reason):
    with pytest.raises((ValueError, RuntimeError), match=reason):
        Small(tmp_path, **options)


def test_kill_while_a_checkpoint_is_written_loses_nothing(launch, tmp_path):
    def body(rank):
        if rank == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        return Trainee(job={"checkpoint_dir": tmp_path, "checkpoint_every": 0, "name": "small"})()

    run = launch(body)
    assert len(run.events("restarting")) == 1
    assert differences([it[0] for it in run.results], [it[0] for it in launch(Trainee()).results]) == []
    assert files_in(tmp_path)[-1] == "step-00000012.pt" and len(files_in(tmp_path)) <= 3
