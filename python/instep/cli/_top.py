"""`instep top`: shows what every rank of a run is doing, until the run ends."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep.cli._parser import Syntax, parse
from instep.cli._status import ABOUT_RUN, one_run, open_console, show
from instep.report._history import damage_reported
from instep.report._status import follow_status

if TYPE_CHECKING:
    from rich.console import Console

SYNTAX = Syntax(
    "top",
    "[RUN]",
    "Shows `instep status` anew every second, until the run ends or you press Ctrl-C. In a pipe it prints "
    f"one status after another, and ends also when the run has stopped writing. {ABOUT_RUN}",
)

_INTERVAL = 1
# A run that has written no status for this many seconds never will.
_LONGEST_START = 120


def main(arguments: list[str]) -> int:
    run_dir = one_run("top", parse(SYNTAX, arguments).operands)
    console, statuses = open_console(), follow_status(run_dir)
    if console.is_terminal and not console.is_dumb_terminal:
        _fill_screen(run_dir, statuses, console)
    while True:
        show(run_dir, status := next(statuses), console)
        state = status["state"]
        if state in ("ended", "stale") or (state == "unknown" and status["age"] > _LONGEST_START):
            return int(state != "ended")
        print()
        time.sleep(_INTERVAL)


def _fill_screen(run_dir: Path, statuses: Iterator[dict[str, Any]], console: "Console") -> None:
    from rich.live import Live
    from rich.text import Text

    from instep.report._screen import draw

    with Live(console=console, screen=True, auto_refresh=False) as live:
        while (status := next(statuses))["state"] != "ended":
            with damage_reported(run_dir):
                lines = draw(status, console.width, console.height)
            live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(lines), refresh=True)
            time.sleep(_INTERVAL)
