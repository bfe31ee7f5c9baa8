"""Hands a plan to the supervisor, and passes what it has to tell to the reporter."""

import contextlib
import importlib.util
import os
import signal
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path

from instep import _core
from instep.launch._keeper import under_keeper
from instep.launch._plan import Cluster, Command, Output, Plan
from instep.launch._runs import STATE
from instep.launch._store import LOOPBACK
from instep.rank import _boot
from instep.report._bulletin import Bulletin
from instep.report._reporter import OnEvent, Outcome, Reporter
from instep.warm import ENTRY, without_late_variables

_CENTURY = timedelta(days=36500)


class Warmth:
    """A warm parent that has not been started, and the record of the ranks' imports that it will follow."""

    def __init__(self, plan: Plan) -> None:
        # Ranks open it by name, so that they hold no descriptor which their children would inherit.
        self.record = f"/proc/{os.getpid()}/fd/{os.memfd_create('instep-imports')}"
        first = plan.commands[0]
        environment = without_late_variables(first.environment) | _guard_variables(plan)
        # The last words are only for `ps`, where a forked rank shows its parent's.
        argv = [first.argv[0], "-u", ENTRY, self.record, "", *first.argv[2:]]
        self.parent = _core.WarmParent(_core.Program(_words(argv), _entries(environment), -1))


def supervise(plan: Plan) -> int:
    """Returns the exit status."""

    def run_once(keeper: _core.Keeper, scratch: str) -> int:
        return run(plan, keeper, scratch, Warmth(plan) if plan.may_fork else None).status

    # Slurm warns of a job's end with SIGUSR1.
    return under_keeper([*plan.signals, signal.SIGUSR1], run_once)


def run(
    plan: Plan,
    keeper: _core.Keeper,
    scratch: str,
    warmth: Warmth | None,
    on_launch: Callable[[list[int]], None] = lambda _: None,
    on_event: OnEvent = lambda *_: None,
) -> Outcome:
    """Runs one job in the keeper's child. `on_launch` gets the pids of each attempt."""
    with contextlib.closing(Bulletin()) as bulletin:
        supervisor = _core.Supervisor(_settings(plan, scratch, warmth, bulletin), keeper)
        try:
            return Reporter(plan, supervisor, bulletin, on_launch, on_event).follow()
        finally:
            supervisor.finish()


def _guard_variables(plan: Plan) -> dict[str, str]:
    torch = importlib.util.find_spec("torch")
    return {
        _boot.GUARD_VARIABLE: str(plan.guard.library),
        _boot.TORCH_VARIABLE: os.path.realpath(os.path.dirname(torch.origin or "")) if torch else "",
    }


def _settings(plan: Plan, scratch: str, warmth: Warmth | None, bulletin: Bulletin) -> _core.Settings:
    private = {
        **_guard_variables(plan),
        _boot.STORE_VARIABLE: "",
        _boot.OBSERVE_VARIABLE: "1" if plan.policy.observe else "",
        _boot.SCRATCH_VARIABLE: scratch,
        _boot.STATE_VARIABLE: str(plan.shared_dir.absolute() / STATE),
        # A watched command may run many worlds, and without restarts nothing would read their copies.
        _boot.COPIES_VARIABLE: "1" if plan.mode == "run" or plan.max_restarts else "",
        _boot.RUN_VARIABLE: plan.run_id,
        _boot.BULLETIN_VARIABLE: bulletin.path,
        _boot.RECORD_VARIABLE: warmth.record if warmth else "",
        **plan.source,
    }
    store = None
    if plan.store_socket is not None:
        host, port = plan.store_socket.getsockname()[:2]
        private[_boot.STORE_VARIABLE] = str(port)
        argv = _words([str(plan.guard.store_server), LOOPBACK if host in ("::", "0.0.0.0") else host])
        store = _core.Program(argv, _entries(os.environ), plan.store_socket.fileno())
    policy = plan.policy
    if plan.cluster:
        private[_boot.STORE_VARIABLE] = str(plan.cluster.meeting.endpoint.port)
    # A host's ranks may have other numbers in the next generation.
    which = "local-rank" if plan.cluster else "rank"
    return _core.Settings(
        watch=plan.mode == "watch",
        commands=[
            _command(command, private, plan.run_dir / "logs" / f"{which}-{rank}-after-verdict.log")
            for rank, command in enumerate(plan.commands)
        ],
        store=store,
        shared_memory=policy.transport == "auto",
        observe=policy.observe,
        policy=_core.Policy(
            stall_notice=_duration(policy.stall_notice),
            stall_timeout=None if policy.stall_timeout is None else _duration(policy.stall_timeout),
        ),
        shutdown_timeout=_duration(plan.shutdown_timeout),
        max_restarts=plan.max_restarts,
        warm_parent=warmth.parent if warmth else None,
        cluster=_cluster(plan, plan.cluster) if plan.cluster else None,
    )


def _cluster(plan: Plan, cluster: Cluster) -> _core.Cluster:
    meeting = cluster.meeting
    link = [str(plan.guard.store_server), "--link", cluster.store_host, str(meeting.endpoint.port)]
    return _core.Cluster(
        name=os.fsencode(cluster.name),
        node_rank=meeting.node_rank,
        min_hosts=meeting.min_hosts,
        max_hosts=meeting.max_hosts,
        coordinates=plan.store_socket is not None,
        link=_core.Program(_words(link), _entries(os.environ), -1),
        address=os.fsencode(meeting.address),
        sign=cluster.sign,
        terms=[(os.fsencode(name), os.fsencode(value)) for name, value in cluster.terms.items()],
        run_id=plan.run_id.encode(),
        join_timeout=_duration(meeting.join_timeout),
        last_call=_duration(meeting.last_call),
        host_timeout=None if cluster.host_timeout is None else _duration(cluster.host_timeout),
    )


def _command(command: Command, private: dict[str, str], aftermath: Path) -> _core.Command:
    return _core.Command(
        _words(command.argv),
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


def _words(argv: list[str]) -> list[bytes]:
    return [os.fsencode(word) for word in argv]


def _entries(environment: Mapping[str, str]) -> list[bytes]:
    return _words([f"{name}={value}" for name, value in environment.items()])


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _CENTURY.total_seconds()))
