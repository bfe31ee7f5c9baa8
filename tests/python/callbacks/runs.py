"""Runs a trainee, and compares a disturbed run with one that has neither faults nor the callback."""

import json
import sys
import tempfile
from pathlib import Path

import torch

from harness import write_script
from resuming.trainee import differences
from warm_runs import run_warm

HERE = Path(__file__).parent
VARIABLES = {"PYTHONPATH": HERE.parent, "OMP_NUM_THREADS": "1", "INSTEP_NO_WARM": "1"}
KILL = "SIGKILL"
TWO_RANKS = ("--nproc-per-node", 2)
NO_RESTART = (*TWO_RANKS, "--max-restarts", 0)
RUN = ("run", *TWO_RANKS)
WATCH = ("watch", "--max-restarts", 9, "--", sys.executable)
SECONDS = 900
_CALLER = """
    import os, runpy, sys
    os.chdir({folder!r})
    sys.argv = {argv!r}
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Runs:
    def __init__(self, framework, folder, start_instep):
        self.framework = framework
        self.script = HERE / f"{framework}_trainee.py"
        self.folder = folder
        self._start = start_instep

    def command(self, name, options):
        return self.script, json.dumps({"out": str(self.folder / name)} | options)

    def start(self, options, *, name="disturbed", launcher=RUN):
        return self._start(*launcher, *self.command(name, options), env=VARIABLES)

    def run(self, options, *, status=0, name="disturbed", launcher=None, flags=TWO_RANKS):
        """With no `launcher`, the ranks are forked from a warm parent that all tests share."""
        if launcher:
            result = self.start(options, name=name, launcher=launcher).wait(SECONDS)
        else:
            script, argument = self.command(name, options)
            place = Path(tempfile.mkdtemp(prefix="launch-", dir=self.folder))
            text = _CALLER.format(folder=str(self.folder), argv=[str(script), argument])
            result = run_warm(place / "run", *flags, write_script(place, text))
        assert result.status == status, result.stderr
        return result

    def run_calm(self, options):
        self.run(options | {"resilient": None, "faults": []}, name="calm")

    def check_survives(self, options, *faults, **how):
        """Each fault ends with the step from which the job must go on."""
        result = self.run({"calm": True, "faults": [it[:4] for it in faults]} | options, **how)
        assert resumed_steps(result) == [it[4] for it in faults], result.stderr
        assert not events(result, "steps_lost") and not events(result, "warning"), result.stderr
        self.check_same()
        return result

    def check_same(self):
        assert self.results("calm")
        assert not (found := differences(self.results("calm"), self.results("disturbed"))), found
        assert self.batches("disturbed") == self.batches("calm")
        assert self._own_checkpoints("disturbed") == self._own_checkpoints("calm")

    def results(self, name):
        return [torch.load(path, "cpu") for path in sorted((self.folder / name).glob("result-*"))]

    def batches(self, name):
        """A step that was not finished has its batches again."""
        return [
            list(dict.fromkeys(path.read_text().splitlines()))
            for path in sorted((self.folder / name).glob("batches-*"))
        ]

    def _own_checkpoints(self, name):
        own = self.folder / name / "own"
        return sorted(path.relative_to(own) for it in ("*.ckpt", "checkpoint-*/*") for path in own.rglob(it))


def events(result, name):
    lines = (result.run_dir / "events.jsonl").read_text().splitlines()
    return [it for it in map(json.loads, lines) if it["event"] == name]


def resumed_steps(result):
    return [it["step"] for it in events(result, "resumed")]
