"""`instep run`: starts ranks as torchrun does, under the supervisor."""

from contextlib import ExitStack

from instep.cli import _output, _policy, _ranks, _rendezvous
from instep.cli._launch import launch
from instep.cli._parser import Options, Syntax, parse
from instep.launch._environment import World, deal_devices, rank_environment
from instep.launch._guard import ensure_guard
from instep.launch._logs import Logs, Stream
from instep.launch._plan import Command, Plan
from instep.launch._runs import new_run
from instep.launch._store import listen

SYNTAX = Syntax(
    "run",
    "[flags] SCRIPT [arguments]",
    "Starts the ranks of SCRIPT on this host, as torchrun does, and says why if they cannot go on. "
    "Everything after SCRIPT belongs to it.",
    _policy.OWN_FLAGS,
    (*_ranks.FLAGS, *_output.FLAGS, *_policy.STOPPING_FLAGS, *_rendezvous.FLAGS),
)


def main(arguments: list[str]) -> int:
    return launch(prepare, parse(SYNTAX, arguments))


def prepare(options: Options, held: ExitStack, search_path: list[str] | None = None) -> Plan:
    """`search_path` is where the source is, if the script does not show that."""
    # What can be refused quickly comes before the compiler, and both before a run is recorded.
    program = _ranks.program_from(options)
    size = _ranks.size_from(options)
    argvs = [program.argv(rank) for rank in range(size)]
    devices = deal_devices(size) if options[_ranks.VIRTUAL_LOCAL_RANK] else None
    role, signals = options[_ranks.ROLE], options[_policy.SIGNALS]
    log_rules = _output.log_rules_from(options, role, size)
    endpoint, rendezvous_id = _rendezvous.rendezvous_from(options)
    store_socket = held.enter_context(listen(endpoint))
    guard = ensure_guard()
    run = held.enter_context(new_run(options[_policy.RUN_DIR]))
    logs = Logs(log_rules, run, rendezvous_id, size)

    # The ranks get a number, since a name could lead them to an address that we do not listen on.
    address, port = store_socket.getsockname()[:2]
    world = World(
        size, role, rendezvous_id, address, port, signals, devices, options[_policy.MAX_RESTARTS] or 0
    )
    commands = [
        Command(
            argv,
            rank_environment(run.id, world, rank, logs.error_file(rank)),
            stdout=logs.output(rank, Stream.stdout),
            stderr=logs.output(rank, Stream.stderr),
        )
        for rank, argv in enumerate(argvs)
    ]
    return Plan(
        mode="run",
        commands=commands,
        run_id=run.id,
        run_dir=run.directory,
        guard=guard,
        policy=_policy.policy_from(options),
        signals=[number.value for number in signals],
        shutdown_timeout=options[_policy.SHUTDOWN_TIMEOUT],
        max_restarts=options[_policy.MAX_RESTARTS],
        store_socket=store_socket,
        source=_policy.source_from(options, run.directory, argvs[0], search_path),
        may_fork=program.may_fork() and not options[_policy.NO_WARM],
        prepare_attempt=logs.make_folders,
    )
