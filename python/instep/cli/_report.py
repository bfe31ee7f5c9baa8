"""`instep report`: writes a run as one HTML file, or as a trace."""

import os
import re
import sys
from pathlib import Path

from instep.cli import _values as values
from instep.cli._parser import Flag, Syntax, parse
from instep.launch._messages import LaunchError, UsageError, plain
from instep.launch._runs import find_run


def _file(text: str) -> str:
    if not text:
        raise ValueError("is empty; name a file")
    return os.path.expanduser(text)


OUTPUT = Flag("output", "FILE", _file, "", "where to write (default: instep-ID.html; - is stdout)", "-o")
TRACE = Flag("trace", None, values.switch, False, "write instep-ID.trace.json, for Perfetto, and no page")

SYNTAX = Syntax(
    "report",
    "[flags] [RUN]",
    "Writes a run's timeline, step times, skips, restarts, lost time and verdict as one HTML file, and "
    "prints its name. RUN is a run's id, the start of one, or its directory. The default is the latest run.",
    (OUTPUT, TRACE),
)


def main(arguments: list[str]) -> int:
    options = parse(SYNTAX, arguments)
    if len(operands := options.operands) > 1:  # flags may also follow the run
        before = [word for word in arguments[: -len(operands)] if word != "--"]
        options = parse(SYNTAX, [*before, *operands[1:]])
        if options.operands:
            raise UsageError(f"`instep report` takes one run; leave out {options.operands[0]!r}")
    run_dir = find_run(operands[0] if operands else None)
    from instep.report._history import damage_reported, read_history
    from instep.report._trace import trace_of
    from instep.report.page._page import page_of

    history = read_history(run_dir)
    with damage_reported(run_dir):
        content = (trace_of if options[TRACE] else page_of)(history).encode()
    if options[OUTPUT] == "-":
        sys.stdout.buffer.write(content)
        return 0
    name = history.id if re.fullmatch("[0-9a-f]{1,32}", history.id) else "run"
    path = Path(options[OUTPUT] or f"instep-{name}.{'trace.json' if options[TRACE] else 'html'}")
    try:
        path.write_bytes(content)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}; choose a file with -o") from None
    print(plain(path))
    return 0
