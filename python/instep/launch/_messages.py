"""What the launcher tells the user before anything runs."""

import contextlib
import sys


class LaunchError(Exception):
    """Something on this machine is in the way. The message says what to do."""

    status = 1


class UsageError(LaunchError):
    """The command line, or a variable that stands for a flag, is wrong."""

    status = 2


def plain(value: object) -> str:
    """As text with no control characters but line ends."""
    from instep._core import printable  # every process under a supervisor imports this module

    return "\n".join(printable(line.encode(errors="replace")) for line in str(value).split("\n"))


def say(text: str) -> None:
    # A closed stderr is no reason not to train.
    with contextlib.suppress(OSError):
        if sys.stderr is not None:
            print(f"instep: {plain(text)}", file=sys.stderr, flush=True)
