"""`instep doctor`: checks that jobs can run on this host."""

from instep.cli import _values as values
from instep.cli._parser import Flag, Syntax, parse
from instep.launch._interrupts import interruptible
from instep.launch._messages import UsageError


def _limit(text: str) -> float:
    if (seconds := values.seconds(text)) < 1:
        raise ValueError("is too short; use 1 or more")
    return seconds


TIME_LIMIT = Flag("time-limit", "SECONDS", _limit, 120.0, "for each check that could hang (default: 120)")

SYNTAX = Syntax(
    "doctor",
    "[flags]",
    "Checks the limits on files and memory, the host's name, torch, the compiler and the GPUs. Then runs an "
    "all_reduce on two ranks, also on NCCL where there are GPUs. Each failure says how to mend it.",
    (TIME_LIMIT,),
)


def main(arguments: list[str]) -> int:
    options = parse(SYNTAX, arguments)
    if options.operands:
        raise UsageError(f"`instep doctor` takes no arguments; leave out {options.operands[0]!r}")
    from instep.doctor._examination import examine

    with interruptible():
        return examine(options[TIME_LIMIT])
