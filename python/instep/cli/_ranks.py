"""torchrun's flags for how many ranks there are and what they run."""

from typing import Any

from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.cli._policy import switch
from instep.launch._devices import KINDS, count_devices
from instep.launch._messages import UsageError
from instep.launch._program import Program

_MOST_RANKS = 256


def _size(text: str) -> int | str:
    if text in KINDS:
        return text
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MOST_RANKS:
        raise ValueError(f"is not supported; use a number from 1 to {_MOST_RANKS}, or {', '.join(KINDS)}")
    return int(text)


SIZE = Flag[int | str](
    "nproc-per-node", "N", _size, 1, f"ranks: 1 to {_MOST_RANKS}, or {', '.join(KINDS)} (default: 1)"
)
MODULE = switch("module", "SCRIPT is a module, as for python -m", "-m")
NO_PYTHON = switch("no-python", "SCRIPT is a program that needs no interpreter")
RUN_PATH = switch("run-path", "run SCRIPT with runpy.run_path")
ROLE = Flag("role", "NAME", str, "default", "becomes ROLE_NAME, and part of the lines' prefix")
VIRTUAL_LOCAL_RANK = switch("virtual-local-rank", "each rank sees one GPU, and LOCAL_RANK=0")
START_METHOD = Flag[str](
    "start-method",
    "METHOD",
    values.one_of("spawn", "fork", "forkserver"),
    "spawn",
    "matters only to --run-path, which supports spawn",
)
MONITOR_INTERVAL = Flag("monitor-interval", "SECONDS", values.seconds, 0.0, "a death is always seen at once")
NUMA_BINDING = Flag(
    "numa-binding", "MODE", values.unsupported("leave it out, or bind with numactl"), None, "not supported"
)
PRINT_COMPLETION = Flag(
    "print-completion", "SHELL", values.unsupported("instep has no shell completion"), None, "not supported"
)

FLAGS: tuple[Flag[Any], ...] = (
    SIZE,
    MODULE,
    NO_PYTHON,
    RUN_PATH,
    ROLE,
    VIRTUAL_LOCAL_RANK,
    START_METHOD,
    MONITOR_INTERVAL,
    NUMA_BINDING,
    PRINT_COMPLETION,
)


def size_from(options: Options) -> int:
    wanted = options[SIZE]
    size = wanted if isinstance(wanted, int) else count_devices(wanted)
    if size > _MOST_RANKS:
        raise UsageError(f"{options.source(SIZE)}: {wanted} means {size} ranks; give at most {_MOST_RANKS}")
    return size


def program_from(options: Options) -> Program:
    if not options.operands:
        raise UsageError("name a script, as in `instep run --nproc-per-node 2 train.py`")
    for other in (NO_PYTHON, RUN_PATH):
        if options[MODULE] and options[other]:
            raise UsageError(f"{options.source(MODULE)} and {options.source(other)} conflict; leave one out")
    if options[RUN_PATH]:
        if options[START_METHOD] != "spawn":
            source = options.source(START_METHOD)
            raise UsageError(f"{source}: {options[START_METHOD]!r} is not supported; use spawn")
        return Program("run-path", options.operands)
    if options[NO_PYTHON]:
        return Program("executable", options.operands)
    return Program("module" if options[MODULE] else "script", options.operands)
