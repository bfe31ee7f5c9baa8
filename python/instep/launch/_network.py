"""This host's addresses and interfaces, as other hosts need them."""

import contextlib
import ctypes
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path

_UP_AND_RUNNING = 0x41
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(host: str) -> list[str]:
    """In the resolver's order. Empty if the name is not known."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(address[0]) for _, _, _, _, address in found))


def is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_own(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def gloo_would_use_loopback() -> bool:
    """Gloo offers its peers the first address of the host's name that it can bind, or else loopback."""
    return is_loopback(next(filter(is_own, resolve(socket.gethostname())), "127.0.0.1"))


def interface_with(address: str) -> str | None:
    wanted = address.partition("%")[0]
    return next((name for name, own in _interfaces() if own == wanted), None)


def interface_towards(address: str) -> str | None:
    # Connecting a datagram socket only looks up the route.
    with contextlib.suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return interface_with(probe.getsockname()[0])
    return None


def main_interface() -> str | None:
    """That of the default route, or else the first that leads off this host."""
    with contextlib.suppress(OSError):
        rows = [row.split() for row in Path("/proc/net/route").read_text().splitlines()[1:]]
        if defaults := [(int(row[6]), row[0]) for row in rows if row[1] == row[7] == "00000000"]:
            return min(defaults)[1]
    for name, address in _interfaces():
        if not is_loopback(address) and not ipaddress.ip_address(address).is_link_local:
            return name
    return None


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interfaces() -> Iterator[tuple[str, str]]:
    """Each address of each interface that is up."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return
    try:
        place = first.value
        while place:
            entry = _Entry.from_address(place)
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
            if (part := _ADDRESS_BYTES.get(family)) and entry.flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
                packed = ctypes.string_at(entry.address, part.stop)[part]
                yield entry.name.decode(errors="surrogateescape"), socket.inet_ntop(family, packed)
            place = entry.next
    finally:
        libc.freeifaddrs(first)
