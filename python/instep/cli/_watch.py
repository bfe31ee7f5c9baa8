"""`instep watch`: supervises a command that starts its own ranks."""

from contextlib import ExitStack

from instep.cli import _policy
from instep.cli._launch import launch
from instep.cli._parser import Options, Syntax, parse
from instep.launch._environment import command_environment
from instep.launch._guard import ensure_guard
from instep.launch._messages import UsageError
from instep.launch._plan import Command, Plan
from instep.launch._program import require_executable
from instep.launch._requeue import lineage_of
from instep.launch._runs import new_run

SYNTAX = Syntax(
    "watch",
    "[flags] [--] COMMAND...",
    "Runs COMMAND, which starts its own ranks on this host, and says why if they cannot go on.",
    (*_policy.OWN_FLAGS, *_policy.STOPPING_FLAGS),  # PET_* variables are for a torchrun in COMMAND
)


def main(arguments: list[str]) -> int:
    return launch(_prepare, parse(SYNTAX, arguments))


def _prepare(options: Options, held: ExitStack) -> Plan:
    if not options.operands:
        raise UsageError("name a command, as in `instep watch python train.py`")
    require_executable(options.operands[0])
    guard = ensure_guard()
    lineage = lineage_of(options.operands)
    run = held.enter_context(new_run(_policy.directory_from(options, lineage)))
    return Plan(
        mode="watch",
        commands=[Command(options.operands, command_environment(run.id))],
        run_id=run.id,
        run_dir=run.directory,
        shared_dir=run.shared,
        guard=guard,
        policy=_policy.policy_from(options),
        signals=[number.value for number in options[_policy.SIGNALS]],
        shutdown_timeout=options[_policy.SHUTDOWN_TIMEOUT],
        max_restarts=options[_policy.MAX_RESTARTS],
        source=_policy.source_from(options, run, lineage, options.operands),
    )
