"""Opens the socket on which the supervisor serves the ranks' TCPStore."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instep.launch._messages import LaunchError, UsageError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    host: str = LOOPBACK
    port: int = 0  # any free one
    host_source: str = "--master-addr"  # the flag or variable to blame
    port_source: str = "--master-port"


def listen(endpoint: Endpoint) -> socket.socket:
    """Binding here, not just picking a number, leaves no moment in which another job takes the port."""
    for family, address in _addresses(endpoint):
        try:
            return socket.create_server((address, endpoint.port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            if error.errno == errno.EADDRINUSE:
                problem = f"port {endpoint.port} is in use{by_whom(endpoint.port)}"
            else:
                problem = f"cannot listen on {address} port {endpoint.port}: {os.strerror(error.errno or 0)}"
            raise LaunchError(f"{problem}; leave out {endpoint.port_source} to get a free port") from None
    raise UsageError(
        f"{endpoint.host_source}: {endpoint.host} is not an address of this host; give --nnodes for a "
        f"job on several hosts, or leave it out to use {LOOPBACK}"
    )


def _addresses(endpoint: Endpoint) -> Sequence[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(endpoint.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(
            f"{endpoint.host_source}: cannot resolve {endpoint.host!r}; leave it out to use {LOOPBACK}"
        ) from None
    addresses = sorted({(family, str(address[0])) for family, _, _, _, address in found})  # IPv4 first
    # The store trusts whoever connects, and ranks on this host have no need of every interface.
    if any(ipaddress.ip_address(address).is_unspecified for _, address in addresses):
        return [(socket.AF_INET, LOOPBACK)]
    return addresses


def by_whom(port: int) -> str:
    sockets = _listening_sockets(port)
    for process in Path("/proc").glob("[0-9]*") if sockets else ():
        with contextlib.suppress(OSError):  # another user's, or gone
            if any(_target(descriptor) in sockets for descriptor in (process / "fd").iterdir()):
                words = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
                return f" by pid {process.name} ({' '.join(words.split())[:120]})"
    return ""


def _listening_sockets(port: int) -> set[str]:
    listening = "0A"
    sockets = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                local_address, state, inode = row[1], row[3], row[9]
                if state == listening and local_address.endswith(f":{port:04X}"):
                    sockets.add(f"socket:[{inode}]")
    return sockets


def _target(descriptor: Path) -> str:
    try:
        return os.readlink(descriptor)
    except OSError:
        return ""
