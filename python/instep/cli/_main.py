"""The `instep` program: picks a command, and turns its failures into a line and an exit status."""

import importlib
import os
import signal
import sys

from instep import __version__
from instep.cli._parser import HelpWanted
from instep.launch._interrupts import Interrupted
from instep.launch._messages import LaunchError, UsageError, say

# Each is a module of this package, imported only when it is used.
_COMMANDS = {
    "run": "start a script's ranks, as torchrun does",
    "watch": "supervise a command that starts its own ranks",
    "status": "show what every rank of a run is doing",
    "top": "show that anew every second",
    "explain": "show a run's verdict with full stacks",
    "report": "write a run's timeline as one HTML file",
    "doctor": "check that jobs can run on this host",
    "build": "compile the guard ahead of time",
    "demo": "train a real model through faults, then see a verdict",
}


def main(arguments: list[str] | None = None) -> int:
    try:
        _fill_closed_streams()
        status = _dispatch(sys.argv[1:] if arguments is None else arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except LaunchError as error:
        say(str(error))
        return error.status
    except Interrupted as interruption:
        return interruption.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As in `instep explain | head`. Python would complain when it flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(str(error))
        return 1


def _fill_closed_streams() -> None:
    """Otherwise the next file or socket would take a closed stream's number, and the ranks' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_overview())
        case ["--version", *_]:
            print(f"instep {__version__}")
        case [command, *rest] if command in _COMMANDS:
            return _perform(command, rest)
        case [word, *_] if word.startswith("-") or word.endswith(".py"):
            raise UsageError(f"a command comes first, as in `instep run {word} ...`; see `instep --help`")
        case [word, *_]:
            raise UsageError(f"there is no command {word!r}; use one of {', '.join(_COMMANDS)}")
        case _:
            raise UsageError(f"name a command ({', '.join(_COMMANDS)}); see `instep --help`")
    return 0


def _perform(command: str, arguments: list[str]) -> int:
    try:
        status: int = importlib.import_module(f"instep.cli._{command}").main(arguments)
    except HelpWanted as wanted:
        from instep.cli._help import help_text

        print(help_text(wanted.syntax))
        return 0
    return status


def _overview() -> str:
    commands = "".join(f"  {name:<9}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        "usage: instep COMMAND ...\n\n"
        "PyTorch distributed training that never hangs without saying why.\n\n"
        f"{commands}\n"
        "`instep COMMAND --help` lists a command's flags, and `instep --version` prints the version."
    )
