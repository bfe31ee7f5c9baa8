"""Puts a worker's troubles into words."""

import itertools
import re
import signal
import traceback

from instep._core import Failure
from instep.job._team import tell

Stack = list[tuple[str, int, str]]  # file, line and function, with the innermost frame first

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MOST_FRAMES = 20


def failure_of(status: int | None) -> Failure:
    """`status` is None for a worker that still runs."""
    if status is None:
        return Failure.TIMED_OUT
    return Failure.KILLED if -status in _FROM_OUTSIDE else Failure.CRASHED


def describe_failure(number: int, pid: int, status: int | None, timeout: float, at: str) -> str:
    """It begins as torch's messages do, which programs look for."""
    if status is None:
        return f"DataLoader timed out after {timeout:g} seconds: worker {number} (pid {pid}) hung at {at}"
    if status >= 0:
        return f"DataLoader worker (pid {pid}) exited unexpectedly with status {status} at {at}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"DataLoader worker (pid {pid}) was killed by {name} at {at}"


def stack_in(last_words: str) -> Stack:
    """In faulthandler's form. A fatal signal's stack follows any that tracing has left."""
    latest = last_words.rpartition("most recent call first")[2]
    return [(file, int(line), function) for file, line, function in _FRAME.findall(latest)]


def describe_stack(stack: Stack) -> str:
    """As a traceback, for an exception."""
    frames = [traceback.FrameSummary(*frame) for frame in reversed(_own_part(stack))]
    lines = "".join(traceback.StackSummary.from_list(frames).format()).rstrip()
    return f"\nThe worker's stack (most recent call last):\n{lines}" if lines else ""


def describe_briefly(stack: Stack) -> str:
    """For a line of the log."""
    frames = [f"{function} at {file}:{line}" for file, line, function in _own_part(stack)]
    return f" (in {', from '.join(frames)})" if frames else ""


def _own_part(stack: Stack) -> Stack:
    """A forked worker has the rank's frames below its own."""
    above = itertools.takewhile(lambda frame: not frame[0].endswith("instep/loader/_worker.py"), stack)
    return [frame for frame in above if not frame[0].endswith("instep/loader/_making.py")][:_MOST_FRAMES]


def tell_of_skip(sample: str, cause: str) -> None:
    tell("sample_skipped", f"the loader left out {sample}: {cause}", sample=sample)
