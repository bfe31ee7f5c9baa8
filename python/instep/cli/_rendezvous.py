"""torchrun's flags for where hosts and ranks meet, and what they mean on one host."""

import re
import uuid
from dataclasses import dataclass
from typing import Any

from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.cli._policy import switch
from instep.launch._messages import UsageError, say
from instep.launch._store import LOOPBACK, Endpoint

MOST_RANKS_IN_ALL = 16384

# The others among these tune torchrun's heartbeats and retries, for which there is --host-timeout.
_WAITS = re.compile(
    r"((join|last_call|close|heartbeat|read)_)?timeout|keep_alive_(interval|max_attempt)"
    r"|cas_backoff_max_seconds"
)
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_CHOICES = {"is_host": (*_YES, *_NO), "store_type": ("tcp",)}


@dataclass(frozen=True)
class Conf:
    join_timeout: float = 600
    last_call: float = 30
    is_host: bool | None = None


def _hosts(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"\d+(:\d+)?", text.strip()):
        raise ValueError("is not a number or a range MIN:MAX")
    counts = [int(count) for count in text.split(":")]
    if not 1 <= counts[0] <= counts[-1] <= MOST_RANKS_IN_ALL:
        raise ValueError(f"is not supported; use 1 to {MOST_RANKS_IN_ALL} hosts, with MIN no more than MAX")
    return counts[0], counts[-1]


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise ValueError("has no valid port; use a number from 0 to 65535")
    return int(text)


def _host(text: str) -> str:
    return text.strip().removeprefix("[").removesuffix("]") or LOOPBACK


def _endpoint(text: str) -> tuple[str, int | None] | None:
    if not (text := text.strip()):
        return None
    if ":" not in text or text.endswith("]"):
        return _host(text), None
    host, _, port = text.rpartition(":")
    return _host(host), _port(port)


def _settings(text: str) -> Conf:
    given = {}
    for setting in text.split(",") if text.strip() else ():
        key, _, value = (part.strip() for part in setting.partition("="))
        if not key or not value:
            raise ValueError("is not a list like KEY=VALUE,KEY=VALUE")
        is_wait = _WAITS.fullmatch(key) and re.fullmatch(r"\d+(\.\d*)?", value)
        if not is_wait and value.lower() not in _CHOICES.get(key, ()):
            raise ValueError(f"has {key}={value}, which is not supported; leave it out")
        given[key] = value.lower()
    return Conf(
        join_timeout=float(given.get("join_timeout", given.get("timeout", Conf.join_timeout))),
        last_call=float(given.get("last_call_timeout", Conf.last_call)),
        is_host=given["is_host"] in _YES if "is_host" in given else None,
    )


NNODES = Flag("nnodes", "N|MIN:MAX", _hosts, (1, 1), "hosts (default: 1, or the nodes of srun)")
NODE_RANK = Flag("node-rank", "N", values.whole_number, 0, "this host's place; 0 coordinates")
STANDALONE = switch("standalone", "one host and a free port, whatever --master-*, --rdzv-* and Slurm say")
MASTER_ADDR = Flag("master-addr", "HOST", _host, LOOPBACK, f"the coordinator's address (default: {LOOPBACK})")
MASTER_PORT = Flag(
    "master-port", "PORT", _port, 0, "the store's port (default: 29500; on one host a free one)"
)
LOCAL_ADDR = Flag(
    "local-addr", "HOST", _host, LOOPBACK, "this host's address for Gloo; on one host, that of the store"
)
BACKEND = Flag[str](
    "rdzv-backend",
    "static|c10d",
    values.one_of("static", "c10d"),
    "static",
    "who coordinates: under static node rank 0, under c10d the host of the endpoint",
)
ENDPOINT = Flag("rdzv-endpoint", "HOST:PORT", _endpoint, None, "takes the place of --master-*")
ID = Flag("rdzv-id", "ID", str, "", "names the job and its log folder, and becomes TORCHELASTIC_RUN_ID")
CONF = Flag(
    "rdzv-conf",
    "KEY=VALUE,...",
    _settings,
    Conf(),
    "join_timeout (default: 600), last_call_timeout (default: 30), is_host",
)
EXIT_BARRIER = Flag(
    "exit-barrier-timeout", "SECONDS", values.seconds, 0.0, "hosts always wait for each other"
)

FLAGS: tuple[Flag[Any], ...] = (
    NNODES,
    NODE_RANK,
    STANDALONE,
    MASTER_ADDR,
    MASTER_PORT,
    LOCAL_ADDR,
    BACKEND,
    ENDPOINT,
    ID,
    CONF,
    EXIT_BARRIER,
)


def rendezvous_from(options: Options) -> tuple[Endpoint, str]:
    """Where the store of a job on one host listens, and the ranks' TORCHELASTIC_RUN_ID."""
    if node_rank := options[NODE_RANK]:
        raise UsageError(
            f"{options.source(NODE_RANK)}: {node_rank} is not a host of a job on one; give --nnodes"
        )
    if options[CONF].is_host is False:
        raise UsageError(f"{options.source(CONF)}: the only host must serve the store; leave is_host out")
    if options[STANDALONE]:
        overridden(options, STANDALONE, MASTER_ADDR, MASTER_PORT, ENDPOINT, ID)
        return _free_port(options, LOCAL_ADDR), str(uuid.uuid4())

    name = options[ID] or "none"
    if options[BACKEND] == "c10d":
        # In torchrun too, this endpoint is where launchers meet. The ranks' store gets a free port.
        overridden(options, BACKEND, MASTER_ADDR, MASTER_PORT)
        named = options[ENDPOINT]
        if named and LOCAL_ADDR not in options:
            return Endpoint(named[0], host_source=options.source(ENDPOINT)), name
        return _free_port(options, LOCAL_ADDR), name

    if named := options[ENDPOINT]:
        overridden(options, ENDPOINT, MASTER_ADDR, MASTER_PORT, LOCAL_ADDR)
        (host, port), source = named, options.source(ENDPOINT)
        if port is None:
            raise UsageError(f"{source}: the static backend needs a port; write HOST:PORT")
        return Endpoint(host, port, source, source), name

    if MASTER_PORT in options:
        overridden(options, MASTER_PORT, LOCAL_ADDR)
        sources = options.source(MASTER_ADDR), options.source(MASTER_PORT)
        return Endpoint(options[MASTER_ADDR], options[MASTER_PORT], *sources), name

    if LOCAL_ADDR in options:
        overridden(options, LOCAL_ADDR, MASTER_ADDR)
    address = LOCAL_ADDR if LOCAL_ADDR in options else MASTER_ADDR
    return _free_port(options, address), options[ID] or str(uuid.uuid4())


def _free_port(options: Options, address: Flag[str]) -> Endpoint:
    return Endpoint(options[address], host_source=options.source(address))


def overridden(options: Options, winner: Flag[Any], *losers: Flag[Any]) -> None:
    if names := [options.source(flag) for flag in losers if flag in options]:
        say(f"{options.source(winner)} overrides {' and '.join(names)}, as in torchrun")
