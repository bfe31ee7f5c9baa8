"""`instep build`: compiles the guard ahead of time."""

from instep.cli._parser import Syntax, parse
from instep.launch._guard import ensure_guard
from instep.launch._interrupts import interruptible
from instep.launch._messages import UsageError

SYNTAX = Syntax(
    "build",
    "",
    "Compiles the guard against the installed torch, so that runs need no compiler, and prints where it is. "
    "CXX chooses the compiler, and INSTEP_CACHE_DIR the cache.",
)


def main(arguments: list[str]) -> int:
    if operands := parse(SYNTAX, arguments).operands:
        raise UsageError(f"`instep build` takes no arguments; leave out {operands[0]!r}")
    with interruptible():
        print(ensure_guard().library.parent)
    return 0
