"""Runs a script as `instep run` would, but in ranks forked from a warm parent, which spares their imports."""

import contextlib
import io
import json
import runpy
import time
from pathlib import Path

import harness
import instep


def run_warm(run_dir: Path, *words: object) -> harness.Result:
    """`words` are flags with their values, and then the script. It must not use its working directory."""
    *flags, script = map(str, words)
    pairs = zip(flags[::2], flags[1::2], strict=True)
    options = {name.removeprefix("--").replace("-", "_"): value for name, value in pairs}
    ranks = int(options.pop("nproc_per_node"))

    def main(_rank):
        runpy.run_path(script, run_name="__main__")

    stdout, stderr, status, started = io.StringIO(), io.StringIO(), 0, time.monotonic()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            instep.spawn(main, nprocs=ranks, run_dir=run_dir, no_freeze=True, **options)
        except instep.JobFailed as failure:
            if failure.verdict is None:
                raise
            status = 1
    saved = run_dir / "verdict.json"
    verdict = json.loads(saved.read_text()) if saved.exists() else None
    seconds = time.monotonic() - started
    return harness.Result(status, stdout.getvalue(), stderr.getvalue(), run_dir, verdict, seconds)
