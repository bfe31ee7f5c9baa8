"""`instep run`: starts ranks as torchrun does, under the supervisor."""

from contextlib import ExitStack
from dataclasses import replace

from instep.cli import _hosts, _output, _policy, _ranks, _rendezvous
from instep.cli._launch import launch
from instep.cli._parser import Options, Syntax, parse
from instep.launch._environment import World, deal_devices, rank_environment
from instep.launch._guard import ensure_guard
from instep.launch._logs import Logs, Stream
from instep.launch._meeting import take_seat
from instep.launch._plan import Cluster, Command, Plan
from instep.launch._requeue import lineage_of
from instep.launch._runs import new_run
from instep.launch._store import listen
from instep.launch._terms import take_token, terms_of

SYNTAX = Syntax(
    "run",
    "[flags] SCRIPT [arguments]",
    "Starts this host's ranks of SCRIPT, as torchrun does, and says why if they cannot go on. "
    "Everything after SCRIPT belongs to it.",
    (*_policy.OWN_FLAGS, *_hosts.FLAGS),
    (*_ranks.FLAGS, *_output.FLAGS, *_policy.STOPPING_FLAGS, *_rendezvous.FLAGS),
)


def main(arguments: list[str]) -> int:
    return launch(prepare, parse(SYNTAX, arguments))


def prepare(
    options: Options, held: ExitStack, search_path: list[str] | None = None, *, one_host: bool = False
) -> Plan:
    """`search_path` is where the source is, if the script does not show that."""
    sign = take_token()
    # What can be refused quickly comes before the compiler, and both before a run is recorded.
    program = _ranks.program_from(options)
    size = _ranks.size_from(options)
    argvs = [program.argv(rank) for rank in range(size)]
    devices = deal_devices(size) if options[_ranks.VIRTUAL_LOCAL_RANK] else None
    role, signals = options[_ranks.ROLE], options[_policy.SIGNALS]
    name = _hosts.name_from(options)
    meeting = None if one_host else _hosts.meeting_from(options, size)
    log_rules = _output.log_rules_from(options, role, size, name, meeting is not None)
    if meeting:
        seat = take_seat(meeting)
        store_socket = seat.store_socket and held.enter_context(seat.store_socket)
        address, port, network = seat.store_host, meeting.endpoint.port, seat.variables
        rendezvous_id = meeting.rendezvous_id
    else:
        endpoint, rendezvous_id = _rendezvous.rendezvous_from(options)
        store_socket = held.enter_context(listen(endpoint))
        # The ranks get a number, since a name could lead them to an address that we do not listen on.
        (address, port), network = store_socket.getsockname()[:2], {}
    guard = ensure_guard()
    lineage = None if one_host else lineage_of(options.operands, has_other_hosts=meeting is not None)
    run = held.enter_context(new_run(_policy.directory_from(options, lineage), name if meeting else None))
    logs = Logs(log_rules, run, rendezvous_id, size)

    max_restarts = options[_policy.MAX_RESTARTS]
    world = World(size, role, rendezvous_id, address, port, signals, devices, max_restarts or 0, network)
    commands = [
        Command(
            argv,
            rank_environment(run.id, world, rank, logs.error_file(rank)),
            stdout=logs.output(rank, Stream.stdout),
            stderr=logs.output(rank, Stream.stderr),
        )
        for rank, argv in enumerate(argvs)
    ]
    plan = Plan(
        mode="run",
        commands=commands,
        run_id=run.id,
        run_dir=run.directory,
        shared_dir=run.shared,
        guard=guard,
        policy=_policy.policy_from(options),
        signals=[number.value for number in signals],
        shutdown_timeout=options[_policy.SHUTDOWN_TIMEOUT],
        max_restarts=max_restarts,
        store_socket=store_socket,
        source=_policy.source_from(options, run, lineage, argvs[0], search_path),
        may_fork=program.may_fork() and not options[_policy.NO_WARM],
        prepare_attempt=logs.make_folders,
    )
    if meeting is None:
        return plan
    timeout = options[_hosts.HOST_TIMEOUT]
    terms = terms_of(plan, meeting, timeout)
    return replace(plan, cluster=Cluster(meeting, name, address, sign, terms, timeout))
