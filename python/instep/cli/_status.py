"""`instep status`: shows what every rank of a run is doing."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep.cli._parser import Flag, Syntax, parse
from instep.cli._values import switch
from instep.launch._messages import UsageError
from instep.launch._runs import find_run
from instep.report._history import damage_reported
from instep.report._status import read_status

if TYPE_CHECKING:
    from rich.console import Console

ABOUT_RUN = "RUN is a run's id, the start of one, or its directory. The default is the latest run."
_JSON = Flag("json", None, switch, False, "print one JSON object")
SYNTAX = Syntax(
    "status",
    "[--json] [RUN]",
    f"Shows each rank's step, pace, line and memory, and which rank the others wait for. {ABOUT_RUN}",
    [_JSON],
)


def main(arguments: list[str]) -> int:
    # No command line follows the run, so flags may come after it too.
    ordered = arguments if "--" in arguments else sorted(arguments, key=lambda word: word[:1] != "-")
    options = parse(SYNTAX, ordered)
    run_dir = one_run("status", options.operands)
    if options[_JSON]:
        print(json.dumps(read_status(run_dir)))
    else:
        show(run_dir, read_status(run_dir), open_console())
    return 0


def one_run(command: str, operands: list[str]) -> Path:
    if len(operands) > 1:
        raise UsageError(f"`instep {command}` takes one run; leave out {operands[1]!r}")
    return find_run(operands[0] if operands else None)


def open_console() -> "Console":
    from rich.console import Console

    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")
    return Console(highlight=False)


def show(run_dir: Path, status: dict[str, Any], console: "Console") -> None:
    from instep.report._screen import draw

    with damage_reported(run_dir), console.capture() as text:
        for line in draw(status, console.width):
            console.print(line, no_wrap=True, overflow="ellipsis")
    # Rich would take a closed pipe for a failure.
    print(text.get(), end="", flush=True)
