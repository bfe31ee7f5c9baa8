"""Runs instep as a user would, and fails the test if a process outlives it."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import pytest

T = TypeVar("T")

# A value of None removes the variable.
Variables = Mapping[str, str | os.PathLike[str] | None]

# Every descendant inherits this, even one that leaves its session and its parent.
_MARK = "HARNESS_MARK"


@dataclass(frozen=True)
class Result:
    status: int  # negative if instep itself died by a signal
    stdout: str
    stderr: str
    run_dir: Path | None  # None if instep made no run
    verdict: Any  # verdict.json, parsed, or None
    seconds: float


class Running:
    """An instep that has been started. As a context manager, it kills what a failed test leaves."""

    def __init__(
        self,
        tmp_path: Path,
        *args: object,
        env: Variables | None = None,
        cwd: Path | None = None,
        program: Sequence[str] = ("-m", "instep"),
        through: Sequence[str] = (),  # a command that runs the rest in its own process, as `env` does
        **popen: Any,
    ) -> None:
        self._mark = uuid.uuid4().hex
        variables = environment(tmp_path, {**(env or {}), _MARK: self._mark})
        self._runs = Path(variables.get("XDG_STATE_HOME", tmp_path / "state"), "instep", "runs")
        # Files, because a pipe that nobody reads yet would block instep.
        streams = Path(tempfile.mkdtemp(prefix="streams-", dir=tmp_path))
        self._stdout, self._stderr = streams / "stdout", streams / "stderr"
        self._started = time.monotonic()
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.process = subprocess.Popen(
                [*through, sys.executable, *program, *map(str, args)],
                env=variables,
                cwd=cwd or tmp_path,
                start_new_session=True,
                **(defaults | popen),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def stdout(self) -> str:
        """What has been printed so far."""
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_bytes().decode(errors="replace")

    @property
    def run_dir(self) -> Path | None:
        for record in self._runs.glob("*/instep-run.json"):
            with contextlib.suppress(OSError, ValueError):
                if json.loads(record.read_text())["pid"] == self.process.pid:
                    return record.parent.resolve()
        return None

    def processes(self) -> dict[int, str]:
        """The command line of instep and of each live descendant, by pid."""
        entry = f"{_MARK}={self._mark}".encode()
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if entry in (folder / "environ").read_bytes().split(b"\0"):
                    words = (folder / "cmdline").read_bytes().replace(b"\0", b" ")
                    found[int(folder.name)] = words.decode(errors="replace")
        return found

    def wait_for(self, text: str, *, count: int = 1, timeout: float = 60) -> None:
        """Waits until stdout and stderr together hold `text` `count` times."""
        deadline = time.monotonic() + timeout
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if (self.stdout + self.stderr).count(text) >= count:
                return
            if over:
                pytest.fail(f"instep did not print {text!r} {count} time(s){self._transcript()}")
            time.sleep(0.02)

    def wait(self, timeout: float = 60) -> Result:
        try:
            try:
                status = self.process.wait(timeout)
            except subprocess.TimeoutExpired:
                status = None
            if status is None:
                pytest.fail(f"still running after {timeout} s: {self.processes()}{self._transcript()}")
            seconds = time.monotonic() - self._started
            # A process that has just been killed takes a moment to go.
            deadline = time.monotonic() + 3
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.02)
            if left:
                pytest.fail(f"instep left processes behind: {left}{self._transcript()}")
        finally:
            self.kill()
        run_dir = self.run_dir
        verdict = None
        if run_dir and (run_dir / "verdict.json").exists():
            verdict = json.loads((run_dir / "verdict.json").read_text())
        return Result(status, self.stdout, self.stderr, run_dir, verdict, seconds)

    def kill(self) -> None:
        """Kills instep and all its descendants."""
        self.process.kill()
        deadline = time.monotonic() + 10
        while (left := self.processes()) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        self.process.wait()

    def _transcript(self) -> str:
        return f"\n--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-4000:]}"


def start_instep(
    tmp_path: Path, *args: object, env: Variables | None = None, cwd: Path | None = None, **popen: Any
) -> Running:
    """Starts `python -m instep ARGS` in `cwd` or else `tmp_path`. `popen` may replace its streams."""
    return Running(tmp_path, *args, env=env, cwd=cwd, **popen)


def run_instep(
    tmp_path: Path,
    *args: object,
    env: Variables | None = None,
    cwd: Path | None = None,
    timeout: float = 60,
    **popen: Any,
) -> Result:
    return start_instep(tmp_path, *args, env=env, cwd=cwd, **popen).wait(timeout)


def environment(tmp_path: Path, changes: Variables | None = None) -> dict[str, str]:
    """Our own environment, without the developer's launcher settings and with `changes`."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name == "INSTEP_CACHE_DIR" or not name.startswith(("INSTEP_", "PET_", "TORCHELASTIC_", "SLURM"))
    }
    if "PYTHONPATH" in variables:  # instep starts in another directory
        folders = variables["PYTHONPATH"].split(os.pathsep)
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
    # It splits a `print` into several writes, which mix where processes share a stream.
    variables.pop("PYTHONUNBUFFERED", None)
    variables["XDG_STATE_HOME"] = str(tmp_path / "state")
    for name, value in (changes or {}).items():
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = str(value)
    return variables


def write_script(folder: Path, text: str, name: str = "train.py") -> Path:
    """Writes `text`, dedented. Its first line that is not blank is line 1."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def eventually(condition: Callable[[], T], timeout: float = 30) -> T:
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"the condition did not come true in {timeout} s")
        time.sleep(0.02)
    return value


@functools.cache
def build_guard() -> subprocess.CompletedProcess[str]:
    """Warms the developer's own cache, so that no test's time limit includes the compiler."""
    command = [sys.executable, "-m", "instep", "build"]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
