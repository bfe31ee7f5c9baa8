"""Runs the benchmark's programs, each under a time limit."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any


class BenchError(Exception):
    """A figure could not be measured."""


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    # A developer's launcher settings would change what is measured.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "INSTEP_CACHE_DIR" or not name.startswith(("INSTEP_", "PET_"))
    }
    return inherited | dict(variables)


def output_of(
    command: Sequence[object],
    variables: Mapping[str, str] | None = None,
    timeout: float = 900,
    status: int = 0,
    **options: Any,
) -> str:
    words = [str(word) for word in command]
    try:
        process = subprocess.Popen(
            words,
            env=environment(variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
    except FileNotFoundError:
        raise BenchError(f"{words[0]} is not installed") from None
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise BenchError(f"{shlex.join(words)} did not end in {timeout} s") from None
    finally:
        if process.returncode is None:
            # Each launcher stops its own ranks on SIGTERM.
            os.killpg(process.pid, signal.SIGTERM)
    if process.returncode != status:
        raise BenchError(f"{shlex.join(words)} ended with status {process.returncode}:\n{stdout}{stderr}")
    return stdout
