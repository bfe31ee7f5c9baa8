"""Runs the demo's two scripts under `instep run`, and checks that each ends as it should."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from rich.console import Console

from instep.launch._folders import runs_folder
from instep.launch._interrupts import Interrupted, interruptible
from instep.launch._messages import LaunchError

_WANTED_ACCURACY = 0.97
_LAUNCH = ("run", "--nproc-per-node", "2")


def main() -> int:
    console = Console(highlight=False, soft_wrap=True)
    with interruptible(), tempfile.TemporaryDirectory(prefix="instep-demo-") as folder:
        _show_training(console, Path(folder))
        _show_verdict(console, Path(folder))
    return 0


def _show_training(console: Console, folder: Path) -> None:
    console.print("[bold]1. Two ranks learn handwritten digits with instep.Job, twice.")
    console.print("The second time, rank 1 gets an extra batch that fits in no memory, and later a SIGKILL.")
    if status := _run(console, folder, _new_run_dir(), "train.py"):
        raise LaunchError(f"the demo's training ended with status {status}; the reason is above")
    calm, faults = _read(folder / "calm.json"), _read(folder / "faults.json")
    accuracy = min(run.get("accuracy", 0) for run in (calm, faults))
    if accuracy < _WANTED_ACCURACY:
        raise LaunchError(f"the demo's model reached {accuracy:.1%}, short of {_WANTED_ACCURACY:.0%}")
    if faults["weights"] != calm["weights"]:
        raise LaunchError("the demo's run with faults ended with other weights than its calm run")
    size = len(bytes.fromhex(calm["weights"]))
    console.print(f"[bold]The weights are the same as the calm run's,[/] in all {size:,} bytes.")


def _show_verdict(console: Console, folder: Path) -> None:
    console.print("\n[bold]2. A plain DDP script with a bug: rank 1 skips a bad batch, and rank 0 does not.")
    run_dir = _new_run_dir()
    status = _run(console, folder, run_dir, "mismatch.py")
    kind = _read(run_dir / "verdict.json").get("kind")
    if kind != "mismatch":
        ending = f"the verdict {kind!r}" if kind else f"status {status} and no verdict"
        raise LaunchError(f"the demo's planted mismatch was not found: the run ended with {ending}")
    console.print(
        "\n[bold]That verdict was the planted bug.[/] For your own script, use `instep run` as torchrun."
    )


def _new_run_dir() -> Path:
    """It outlives the demo, since a verdict ends by offering `instep explain`."""
    return runs_folder().with_name("demo") / os.urandom(4).hex()


def _run(console: Console, folder: Path, run_dir: Path, script: str) -> int:
    # A copy, because a verdict names the innermost frame outside installed packages.
    (folder / script).write_bytes(resources.files("instep.demo").joinpath(f"_{script}").read_bytes())
    console.print(f"[dim]$ instep {' '.join(_LAUNCH)} {script}")
    command = [sys.executable, "-m", "instep", *_LAUNCH, "--run-dir", str(run_dir), script]
    with subprocess.Popen(command, cwd=folder, env=_environment()) as process:
        try:
            status = process.wait()
        except Interrupted:
            process.send_signal(signal.SIGTERM)
            raise
    return status


def _environment() -> dict[str, str]:
    """Ours, without flags that were meant for the user's own jobs, such as INSTEP_OBSERVE."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name == "INSTEP_CACHE_DIR" or not name.startswith(("INSTEP_", "PET_"))
    }
    # The runs start in another directory.
    for name in ("INSTEP_CACHE_DIR", "PYTHONPATH"):
        if paths := variables.get(name):
            variables[name] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return variables


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_text())) if file.exists() else {}
