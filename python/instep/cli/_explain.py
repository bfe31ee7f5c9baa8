"""`instep explain`: shows a run's verdict in full."""

from instep.cli._parser import Syntax, parse
from instep.launch._messages import UsageError
from instep.launch._runs import find_run

SYNTAX = Syntax(
    "explain",
    "[RUN]",
    "Shows a run's verdict with full stacks. RUN is a run's id, the start of one, or its directory. "
    "The default is the latest run.",
)


def main(arguments: list[str]) -> int:
    operands = parse(SYNTAX, arguments).operands
    if len(operands) > 1:
        raise UsageError(f"`instep explain` takes one run; leave out {operands[1]!r}")
    run_dir = find_run(operands[0] if operands else None)
    from instep.report._explain import explain

    return explain(run_dir)
