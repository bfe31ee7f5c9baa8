"""The flags that `run` and `watch` share."""

from pathlib import Path
from typing import Any, Literal

from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.launch._messages import say
from instep.launch._plan import Policy
from instep.launch._requeue import Lineage, claim_directory
from instep.launch._runs import Run


def switch(name: str, help: str, short: str | None = None) -> Flag[bool]:
    return Flag(name, None, values.switch, False, help, short)


RUN_DIR = Flag[Path | None](
    "run-dir", "DIR", values.path, None, "the run's directory (default: under $XDG_STATE_HOME/instep/runs)"
)
TRANSPORT = Flag[Literal["auto", "gloo"]](
    "transport", "auto|gloo", values.one_of("auto", "gloo"), "auto", "gloo keeps Gloo for CPU tensors"
)
STALL_NOTICE = Flag(
    "stall-notice",
    "SECONDS",
    values.seconds,
    Policy.stall_notice,
    "say who is waited for, and where it is, after this long (default: 30)",
)
STALL_TIMEOUT = Flag[float | None](
    "stall-timeout",
    "SECONDS",
    values.seconds,
    None,
    "end a job whose awaited rank makes no progress for this long (default: the group's timeout; 0 is never)",
)
OBSERVE = switch("observe", "print verdicts, but keep the stock transport and stop nothing")
ON_VERDICT = Flag[str | None]("on-verdict", "COMMAND", str, None, "run this with the path of verdict.json")
NO_FREEZE = switch("no-freeze", "import from the live files, not from those saved at launch")
NO_WARM = switch("no-warm", "start every attempt cold, not from a parent that has done the imports")

OWN_FLAGS: tuple[Flag[Any], ...] = (
    RUN_DIR,
    TRANSPORT,
    STALL_NOTICE,
    STALL_TIMEOUT,
    OBSERVE,
    ON_VERDICT,
    NO_FREEZE,
    NO_WARM,
)

_USUAL_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
SIGNALS = Flag(
    "signals-to-handle",
    "LIST",
    values.signals,
    values.signals(_USUAL_SIGNALS),
    f"signals to pass on (default: {_USUAL_SIGNALS})",
)
SHUTDOWN_TIMEOUT = Flag(
    "shutdown-timeout",
    "SECONDS",
    values.seconds,
    30.0,
    "from passing a signal on until SIGKILL (default: 30)",
    last_variable="TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
)
MAX_RESTARTS = Flag[int | None](
    "max-restarts",
    "N",
    values.count,
    None,
    "start a failed job again, at most this often (default: 0; with a Job, while it gets further)",
)

STOPPING_FLAGS: tuple[Flag[Any], ...] = (SIGNALS, SHUTDOWN_TIMEOUT, MAX_RESTARTS)


def directory_from(options: Options, lineage: Lineage | None) -> Path | None:
    """None for a new one."""
    return options[RUN_DIR] or claim_directory(lineage)


def source_from(
    options: Options, run: Run, lineage: Lineage | None, argv: list[str], search_path: list[str] | None = None
) -> dict[str, str]:
    """Freezes the command's source, unless a flag says not to."""
    from instep.source import _freeze, _origin  # loads the core

    if options[NO_FREEZE] or options[OBSERVE]:
        return _freeze.UNFROZEN
    if lineage and lineage.restarts and (kept := _origin.take_up(run.directory, run.shared, lineage)):
        say("Slurm has requeued this job, which keeps the source that it had at its first launch")
        return kept
    return _freeze.freeze(run.directory, search_path or _freeze.search_path_for(argv), lineage=lineage)


def policy_from(options: Options) -> Policy:
    return Policy(
        transport=options[TRANSPORT],
        stall_notice=options[STALL_NOTICE],
        stall_timeout=options[STALL_TIMEOUT],
        observe=options[OBSERVE],
        on_verdict=options[ON_VERDICT] or None,
    )
