"""Reads from the flags and from Slurm whether a job has several hosts, and how they meet."""

import re
import socket
from typing import Any

from instep.cli import _rendezvous as flags
from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.launch import _slurm
from instep.launch._meeting import Meeting
from instep.launch._messages import UsageError
from instep.launch._store import LOOPBACK, Endpoint

_STATIC_PORT = 29500
_C10D_PORT = 29400
_LONGEST_NAME = 64

# With any of these, and without --nnodes, a task of `srun` is a job of its own.
_EXPLICIT = (flags.NODE_RANK, flags.MASTER_ADDR, flags.MASTER_PORT, flags.BACKEND, flags.ENDPOINT)


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII) or len(text) > _LONGEST_NAME:
        raise ValueError(f"is not a host's name; use 1 to {_LONGEST_NAME} letters, digits, _, . and -")
    return text


def _timeout(text: str) -> float:
    if (seconds := values.seconds(text)) < 1:
        raise ValueError("is too short to tell a lost host from a busy one; use 1 or more")
    return seconds


HOST_TIMEOUT = Flag[float | None](
    "host-timeout",
    "SECONDS",
    _timeout,
    None,
    "a host that is silent for this long is unreachable (default: 10 for a Job, or else 60)",
)
HOST_NAME = Flag("host-name", "NAME", _name, "", "what messages call this host (default: its name)")

FLAGS: tuple[Flag[Any], ...] = (HOST_TIMEOUT, HOST_NAME)


def name_from(options: Options) -> str:
    usual = _slurm.node_name() or socket.gethostname()
    return options[HOST_NAME] or re.sub(r"^\W|[^\w.-]", "_", usual, flags=re.ASCII)[:_LONGEST_NAME] or "host"


def meeting_from(options: Options, ranks_per_host: int) -> Meeting | None:
    """None for a job on one host."""
    least, most = options[flags.NNODES]
    if options[flags.STANDALONE]:
        if least > 1:
            standalone, nnodes = options.source(flags.STANDALONE), options.source(flags.NNODES)
            raise UsageError(f"{standalone} is for one host, and {nnodes} asks for {least}; leave one out")
        return None
    if most == 1 and (flags.NNODES in options or any(flag in options for flag in _EXPLICIT)):
        return None
    step = _step_for(options)
    if flags.NNODES not in options:
        if step is None or step.nodes == 1:
            return None
        least = most = step.nodes
    if step:
        _check_tasks(options, step, least, most)
    if most * ranks_per_host > flags.MOST_RANKS_IN_ALL:
        raise UsageError(
            f"{most} hosts of {ranks_per_host} ranks are {most * ranks_per_host} ranks; "
            f"a job has at most {flags.MOST_RANKS_IN_ALL}"
        )

    conf = options[flags.CONF]
    # Under c10d torchrun ignores --node-rank, which Kubeflow sets all the same.
    is_ranked = options[flags.BACKEND] == "static" or step is not None
    node_rank = _node_rank(options, step, most) if is_ranked else None
    by_default = is_ranked and node_rank is None and least == most and conf.is_host is None
    if by_default:
        node_rank = 0
    if node_rank is not None and conf.is_host == (node_rank != 0):
        raise UsageError(
            f"{options.source(flags.CONF)}: is_host contradicts node rank {node_rank}, since node rank 0 "
            "serves the store; leave it out"
        )
    local = Endpoint(options[flags.LOCAL_ADDR], host_source=options.source(flags.LOCAL_ADDR))
    return Meeting(
        endpoint=_endpoint(options, step),
        min_hosts=least,
        max_hosts=most,
        node_rank=node_rank,
        coordinates=conf.is_host if node_rank is None else node_rank == 0,
        needs_address=by_default,
        local_address=local if flags.LOCAL_ADDR in options else None,
        rendezvous_id=options[flags.ID] or (f"{step.job.id}.{step.id}" if step else "none"),
        join_timeout=conf.join_timeout,
        last_call=conf.last_call,
    )


def _node_rank(options: Options, step: _slurm.Step | None, hosts: int) -> int | None:
    if flags.NODE_RANK not in options:
        return step.place if step else None
    if (node_rank := options[flags.NODE_RANK]) >= hosts:
        source = options.source(flags.NODE_RANK)
        raise UsageError(f"{source}: {node_rank} is not one of {hosts} hosts; use 0 to {hosts - 1}")
    return node_rank


def _names_coordinator(options: Options) -> bool:
    return bool(options[flags.ENDPOINT]) or (
        options[flags.BACKEND] == "static" and flags.MASTER_ADDR in options
    )


def _step_for(options: Options) -> _slurm.Step | None:
    """The step of `srun`, where the flags leave something for it to say."""
    if _names_coordinator(options) and (flags.NODE_RANK in options or options[flags.BACKEND] == "c10d"):
        return None
    step = _slurm.current_step()
    return step if step and step.tasks > 1 else None


def _check_tasks(options: Options, step: _slurm.Step, least: int, most: int) -> None:
    if step.tasks > most and step.tasks > step.nodes:
        raise UsageError(
            f"srun started {step.tasks} tasks on {step.nodes} node(s), and instep starts a node's ranks "
            "itself; use --ntasks-per-node=1 and --nproc-per-node, or --standalone to make each task a job "
            "of its own"
        )
    if not least <= step.tasks <= most:
        wanted = least if least == most else f"{least} to {most}"
        raise UsageError(
            f"{options.source(flags.NNODES)} asks for {wanted} hosts, and srun started {step.tasks} tasks; "
            "leave it out"
        )


def _endpoint(options: Options, step: _slurm.Step | None) -> Endpoint:
    is_static = options[flags.BACKEND] == "static"
    if named := options[flags.ENDPOINT]:
        flags.overridden(options, flags.ENDPOINT, flags.MASTER_ADDR, flags.MASTER_PORT)
        (host, port), source = named, options.source(flags.ENDPOINT)
        if port is None and is_static:
            raise UsageError(f"{source}: the static backend needs a port; write HOST:PORT")
        endpoint = Endpoint(host, _C10D_PORT if port is None else port, source, source)
    elif is_static or step:
        host, source = options[flags.MASTER_ADDR], options.source(flags.MASTER_ADDR)
        port = _STATIC_PORT
        if step and flags.MASTER_ADDR not in options:
            host, source, port = _slurm.address_of(step.first_node), "SLURM_STEP_NODELIST", step.port
        if flags.MASTER_PORT in options:
            port = options[flags.MASTER_PORT]
        is_slurms = step is not None and flags.NNODES not in options
        advice = "--nnodes and --master-port" if is_slurms else options.source(flags.MASTER_PORT)
        endpoint = Endpoint(host, port, source, advice)
    else:
        flags.overridden(options, flags.BACKEND, flags.MASTER_ADDR, flags.MASTER_PORT)
        endpoint = Endpoint(LOOPBACK, _C10D_PORT, "--rdzv-endpoint", "--rdzv-endpoint")
    if endpoint.port == 0:
        raise UsageError(f"{endpoint.port_source}: the other hosts cannot find a free port; name one, not 0")
    return endpoint
