"""Runs the programs that may hang or crash, each under a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from instep.launch._interrupts import uninterrupted

_TIME_TO_STOP = 10


@dataclass(frozen=True)
class Ending:
    status: int | None  # None if its time ran out
    output: str

    @property
    def last_words(self) -> str:
        last = self.output.strip().rpartition("\n")[2][:400]
        status = self.status or 0
        return last or (f"signal {-status}" if status < 0 else f"status {status}")


def run_python(arguments: list[str], folder: Path, limit: float, variables: Mapping[str, str]) -> Ending:
    # The user's launcher settings would make it part of a job, or send alerts.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "INSTEP_CACHE_DIR" or not name.startswith(("INSTEP_", "PET_", "SLURM_"))
    }
    child, status = None, None
    with (folder / "output").open("w+b") as output:
        try:
            with uninterrupted():
                child = subprocess.Popen(
                    [sys.executable, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    # So that a module of the user's cannot take the place of one of torch's.
                    env=inherited | {"PYTHONSAFEPATH": "1", **variables},
                    process_group=0,
                )
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(limit)
        finally:
            if child is not None:
                with uninterrupted():
                    _stop(child)
        output.seek(0)
        return Ending(status, output.read().decode(errors="replace"))


def _stop(child: subprocess.Popen[bytes]) -> None:
    """One that is stuck in a driver may outlast even SIGKILL."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        child.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_TIME_TO_STOP)
