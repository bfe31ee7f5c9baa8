"""Hands a plan to the supervisor, and passes what it has to tell to the reporter."""

import importlib.util
import os
from datetime import timedelta
from pathlib import Path

from instep import _core
from instep.launch._plan import Command, Output, Plan
from instep.rank._boot import GUARD_VARIABLE, STORE_VARIABLE, TORCH_VARIABLE
from instep.report._reporter import Reporter

_CENTURY = timedelta(days=36500)


def supervise(plan: Plan) -> int:
    """Returns the exit status."""
    supervisor = _core.Supervisor(_settings(plan))
    try:
        return Reporter(plan, supervisor).follow()
    finally:
        supervisor.finish()


def _settings(plan: Plan) -> _core.Settings:
    torch = importlib.util.find_spec("torch")
    private = {
        GUARD_VARIABLE: str(plan.guard.library),
        TORCH_VARIABLE: os.path.realpath(os.path.dirname(torch.origin or "")) if torch else "",
        STORE_VARIABLE: "",
        **plan.source,
    }
    store = None
    if plan.store_socket is not None:
        host, port = plan.store_socket.getsockname()[:2]
        private[STORE_VARIABLE] = str(port)
        argv = [os.fsencode(plan.guard.store_server), host.encode()]
        store = _core.Program(argv, _entries(dict(os.environ)), plan.store_socket.fileno())
    policy = plan.policy
    return _core.Settings(
        watch=plan.mode == "watch",
        commands=[
            _command(command, private, plan.run_dir / "logs" / f"rank-{rank}-after-verdict.log")
            for rank, command in enumerate(plan.commands)
        ],
        store=store,
        shared_memory=policy.transport == "auto",
        observe=policy.observe,
        policy=_core.Policy(
            stall_notice=_duration(policy.stall_notice),
            stall_timeout=None if policy.stall_timeout is None else _duration(policy.stall_timeout),
        ),
        signals=plan.signals,
        shutdown_timeout=_duration(plan.shutdown_timeout),
    )


def _command(command: Command, private: dict[str, str], aftermath: Path) -> _core.Command:
    return _core.Command(
        [os.fsencode(word) for word in command.argv],
        _entries(command.environment | private),
        _route(command.stdout, None),
        _route(command.stderr, aftermath),
    )


def _route(output: Output, aftermath: Path | None) -> _core.OutputRoute:
    return _core.OutputRoute(
        console=output.console,
        prefix=os.fsencode(output.prefix),
        log_file=os.fsencode(output.log_file or ""),
        filtered_file=os.fsencode(output.filtered_file or ""),
        filters=[os.fsencode(text) for text in output.filters],
        aftermath_file=os.fsencode(aftermath or ""),
    )


def _entries(environment: dict[str, str]) -> list[bytes]:
    return [os.fsencode(f"{name}={value}") for name, value in environment.items()]


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _CENTURY.total_seconds()))
