"""torchrun's flags for where the ranks meet, as they apply to one host."""

import re
import uuid
from typing import Any

from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.cli._policy import switch
from instep.launch._messages import UsageError, say
from instep.launch._store import LOOPBACK, Endpoint

_ONE_HOST = "instep runs on one host"

# These bound the wait for other hosts, so one host meets any value.
_WAITS = re.compile(
    r"((join|last_call|close|heartbeat|read)_)?timeout|keep_alive_(interval|max_attempt)"
    r"|cas_backoff_max_seconds"
)
_SETTLED = {"is_host": ("1", "true", "t", "yes", "y"), "store_type": ("tcp",)}


def _one_node(text: str) -> None:
    if not re.fullmatch(r"\d+(:\d+)?", text.strip()):
        raise ValueError("is not a number or a range MIN:MAX")
    if any(int(count) != 1 for count in text.split(":")):
        raise ValueError(f"is not supported; {_ONE_HOST}, so use 1")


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


def _settings(text: str) -> None:
    for setting in text.split(",") if text.strip() else ():
        key, _, value = (part.strip() for part in setting.partition("="))
        if not key or not value:
            raise ValueError("is not a list like KEY=VALUE,KEY=VALUE")
        is_wait = _WAITS.fullmatch(key) and re.fullmatch(r"\d+(\.\d*)?", value)
        if not is_wait and value.lower() not in _SETTLED.get(key, ()):
            raise ValueError(f"has {key}={value}, which is not supported; leave it out")


NNODES = Flag("nnodes", "1", _one_node, None, "only 1 is supported")
NODE_RANK = Flag("node-rank", "0", values.only_zero(f"{_ONE_HOST}, so use 0"), 0, "only 0 is supported")
STANDALONE = switch("standalone", "meet on a free port, whatever --master-* and --rdzv-* say")
MASTER_ADDR = Flag("master-addr", "HOST", _host, LOOPBACK, f"an address of this host (default: {LOOPBACK})")
MASTER_PORT = Flag("master-port", "PORT", _port, 0, "the store's port (default: a free one)")
LOCAL_ADDR = Flag("local-addr", "HOST", _host, LOOPBACK, "the store's address, where its port is a free one")
BACKEND = Flag[str](
    "rdzv-backend",
    "static|c10d",
    values.one_of("static", "c10d"),
    "static",
    "static serves the store on the endpoint's port, c10d on a free one",
)
ENDPOINT = Flag("rdzv-endpoint", "HOST:PORT", _endpoint, None, "takes the place of --master-*")
ID = Flag("rdzv-id", "ID", str, "", "becomes TORCHELASTIC_RUN_ID, and names the log folder")
CONF = Flag("rdzv-conf", "KEY=VALUE,...", _settings, None, "timeouts for other hosts; one host never waits")
EXIT_BARRIER = Flag("exit-barrier-timeout", "SECONDS", values.seconds, 0.0, "one host never waits")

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
    """Where the store listens, and the ranks' TORCHELASTIC_RUN_ID."""
    if options[STANDALONE]:
        _overridden(options, STANDALONE, MASTER_ADDR, MASTER_PORT, ENDPOINT, ID)
        return _free_port(options, LOCAL_ADDR), str(uuid.uuid4())

    name = options[ID] or "none"
    if options[BACKEND] == "c10d":
        # In torchrun too, this endpoint is where launchers meet. The ranks' store gets a free port.
        _overridden(options, BACKEND, MASTER_ADDR, MASTER_PORT)
        named = options[ENDPOINT]
        if named and LOCAL_ADDR not in options:
            return Endpoint(named[0], host_source=options.source(ENDPOINT)), name
        return _free_port(options, LOCAL_ADDR), name

    if named := options[ENDPOINT]:
        _overridden(options, ENDPOINT, MASTER_ADDR, MASTER_PORT, LOCAL_ADDR)
        (host, port), source = named, options.source(ENDPOINT)
        if port is None:
            raise UsageError(f"{source}: the static backend needs a port; write HOST:PORT")
        return Endpoint(host, port, source, source), name

    if MASTER_PORT in options:
        _overridden(options, MASTER_PORT, LOCAL_ADDR)
        sources = options.source(MASTER_ADDR), options.source(MASTER_PORT)
        return Endpoint(options[MASTER_ADDR], options[MASTER_PORT], *sources), name

    if LOCAL_ADDR in options:
        _overridden(options, LOCAL_ADDR, MASTER_ADDR)
    address = LOCAL_ADDR if LOCAL_ADDR in options else MASTER_ADDR
    return _free_port(options, address), options[ID] or str(uuid.uuid4())


def _free_port(options: Options, address: Flag[str]) -> Endpoint:
    return Endpoint(options[address], host_source=options.source(address))


def _overridden(options: Options, winner: Flag[Any], *losers: Flag[Any]) -> None:
    if names := [options.source(flag) for flag in losers if flag in options]:
        say(f"{options.source(winner)} overrides {' and '.join(names)}, as in torchrun")
