"""Finds a C++ compiler, and runs it so that none outlives instep's interest in it."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

from instep.launch._interrupts import uninterrupted
from instep.launch._messages import LaunchError

_NEEDED = "GCC 11 or Clang 14, or later"
_PROBE = """
#if defined(__clang__) ? __clang_major__ < 14 : __GNUC__ < 11
#error "too old"
#endif
#include <bit>
#include <span>
"""


class CompileError(Exception):
    def __init__(self, command: list[str], status: int, output: str) -> None:
        self.log = f"{shlex.join(command)}\n{output}"
        lines = [line for line in output.splitlines() if line.strip()]
        errors = [line for line in lines if re.search(r"error\b|undefined reference|cannot find", line)]
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        self.first_errors = [line[:300] for line in errors or lines][:5] or [f"{command[0]} {ending}"]


def find_compiler(workshop: Path) -> list[str]:
    """The first compiler that can build the guard."""
    probe = workshop / "probe.cpp"
    probe.write_text(_PROBE)
    refusals = []
    for compiler in _candidates():
        try:
            run_together([[*compiler, "-std=c++20", "-fsyntax-only", str(probe)]], workshop)
        except CompileError as error:
            refusals.append(f"{shlex.join(compiler)} is too old or broken ({error.first_errors[0]})")
        else:
            return compiler
    raise LaunchError(f"{refusals[0]}; install {_NEEDED}, and name it in CXX")


def run_together(commands: list[list[str]], workshop: Path) -> None:
    """Runs the commands in parallel. The first failure, or any exception, kills the rest."""
    running: dict[subprocess.Popen[bytes], tuple[list[str], Path]] = {}
    try:
        for number, command in enumerate(commands):
            log = workshop / f"{number}.log"
            with uninterrupted():
                running[_start(command, log, workshop)] = command, log
        while running:
            time.sleep(0.02)
            for process in [process for process in running if process.poll() is not None]:
                command, log = running.pop(process)
                if process.returncode != 0:
                    raise CompileError(command, process.returncode, log.read_text(errors="replace"))
    finally:
        with uninterrupted():
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start(command: list[str], log: Path, workshop: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # A killed compiler leaves its temporary files. And we look for the English "error".
                env=dict(os.environ, TMPDIR=str(workshop), LC_ALL="C"),
                process_group=0,  # the driver's children do the work
            )
        except OSError as error:
            raise CompileError(command, 1, str(error)) from None


def _candidates() -> list[list[str]]:
    if chosen := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):
            words = shlex.split(chosen)  # as in "ccache g++"
            if shutil.which(words[0]):
                return [words]
        raise LaunchError(f"CXX: cannot find the compiler {chosen!r}; correct it or unset it")
    if found := [[name] for name in ("c++", "g++", "clang++") if shutil.which(name)]:
        return found
    raise LaunchError(
        f"there is no C++ compiler to build the guard with; install {_NEEDED} (`apt install g++`), "
        "or run `instep build` where the image is made"
    )
