"""`instep demo`: trains a real model through faults, then shows a verdict."""

from instep.cli._parser import Syntax, parse
from instep.launch._messages import UsageError

SYNTAX = Syntax(
    "demo",
    "",
    "Trains a small model on two ranks through an out-of-memory batch and a killed rank, and compares its "
    "weights with a calm run's. Then shows the verdict on a script with a planted mismatch.",
)


def main(arguments: list[str]) -> int:
    if operands := parse(SYNTAX, arguments).operands:
        raise UsageError(f"`instep demo` takes no arguments; leave out {operands[0]!r}")
    from instep.demo import _tour

    return _tour.main()
