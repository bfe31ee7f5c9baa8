"""Where the hosts of a job meet: which of them serves the store, and how the others reach it."""

import errno
import ipaddress
import os
import socket
import time
from dataclasses import dataclass

from instep.launch import _network
from instep.launch._messages import LaunchError, UsageError, say
from instep.launch._store import LOOPBACK, Endpoint, by_whom

_GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
_BETWEEN_LOOKUPS = 0.5
_BETWEEN_NOTICES = 30


@dataclass(frozen=True)
class Meeting:
    """What the flags, or the scheduler, say of a job on several hosts."""

    endpoint: Endpoint
    min_hosts: int
    max_hosts: int
    node_rank: int | None
    coordinates: bool | None  # None: if this host has the address, and is the first to take the port
    needs_address: bool  # it coordinates only by default, which is a mistake on any other host
    local_address: Endpoint | None
    rendezvous_id: str
    join_timeout: float
    last_call: float

    @property
    def address(self) -> str:
        host, port = self.endpoint.host, self.endpoint.port
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Seat:
    """This host's part in the meeting."""

    store_socket: socket.socket | None  # on the coordinator
    store_host: str  # for this host's supervisor and ranks
    variables: dict[str, str]  # for its ranks


def take_seat(meeting: Meeting) -> Seat:
    endpoint = meeting.endpoint
    addresses = _await_addresses(meeting)
    if any(ipaddress.ip_address(address).is_unspecified for address in addresses):
        if meeting.coordinates is False:
            raise UsageError(f"{endpoint.host_source}: {endpoint.host} names no host; name the coordinator")
        return Seat(_listen(meeting, None), LOOPBACK, _gloo_variables(meeting, None))

    own = [address for address in addresses if _network.is_own(address)]
    is_here = bool(own) or endpoint.host == socket.gethostname()
    if meeting.needs_address and not is_here:
        raise UsageError(
            f"{endpoint.host_source}: {endpoint.host} is not an address of this host, so say which host this "
            "is, with --node-rank"
        )
    # A name may mean another address to other hosts: Debian gives a host's own name 127.0.1.1.
    is_exact = bool(own) and (_network.is_number(endpoint.host) or endpoint.host == "localhost")
    exact = min(own, key=_network.family_of) if is_exact else None
    store_socket = None
    if meeting.coordinates or (meeting.coordinates is None and is_here):
        store_socket = _listen(meeting, exact)
    if store_socket and not is_here:
        say(f"{endpoint.host} is not an address of this host, so port {endpoint.port} must be forwarded here")
    if exact and _network.is_loopback(exact):
        return Seat(store_socket, exact, {})  # so all hosts are on this machine
    outer = next((address for address in own or addresses if not _network.is_loopback(address)), None)
    return Seat(store_socket, endpoint.host, _gloo_variables(meeting, outer))


def _await_addresses(meeting: Meeting) -> list[str]:
    """Kubernetes publishes a pod's name some time after the pod has started."""
    endpoint, started, notices = meeting.endpoint, time.monotonic(), 0
    while not (addresses := _network.resolve(endpoint.host)):
        waited = time.monotonic() - started
        if waited >= meeting.join_timeout:
            raise LaunchError(
                f"{endpoint.host_source}: the name {endpoint.host!r} did not resolve in "
                f"{meeting.join_timeout:g} s; check it, or wait longer with --rdzv-conf join_timeout=SECONDS"
            )
        if waited >= notices * _BETWEEN_NOTICES:
            notices += 1
            say(f"waiting for the name {endpoint.host!r} ({endpoint.host_source}) to resolve")
        time.sleep(_BETWEEN_LOOKUPS)
    return addresses


def _listen(meeting: Meeting, address: str | None) -> socket.socket | None:
    """On every interface, if there is no address. None if another host of this machine came first."""
    port = meeting.endpoint.port
    both = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else _network.family_of(address or "")
    try:
        return socket.create_server(
            (address or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            problem = f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
        elif meeting.coordinates is None:
            return None
        else:
            problem = f"port {port} is in use{by_whom(port)}"
        advice = f"give all hosts another with {meeting.endpoint.port_source}"
        if meeting.needs_address:
            advice = f"give this host its --node-rank, or {advice}"
        raise LaunchError(f"{problem}; {advice}") from None


def _gloo_variables(meeting: Meeting, store_address: str | None) -> dict[str, str]:
    if os.environ.get(_GLOO_VARIABLE):
        return {}
    if local := meeting.local_address:
        interface = next(filter(None, map(_network.interface_with, _network.resolve(local.host))), None)
        if interface is not None and interface != "lo":
            return {_GLOO_VARIABLE: interface}
        say(f"{local.host_source}: no network interface of this host has {local.host}, so it is not used")
    if not _network.gloo_would_use_loopback():
        return {}
    interface = (store_address and _network.interface_towards(store_address)) or _network.main_interface()
    return {_GLOO_VARIABLE: interface} if interface else {}
