"""Checks that this host's name leads to an address, which Gloo and torch's store look up for each group."""

import os
import socket
import threading

from instep.doctor._finding import Finding
from instep.launch import _network

_PATIENCE = 5  # seconds


def check_host_name() -> Finding:
    known = [name for _, name in socket.if_nameindex()]
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if unknown := [name for name in chosen.split(",") if chosen and name not in known]:
        return Finding(
            "FAIL",
            f"GLOO_SOCKET_IFNAME names {unknown[0]!r}, which is no interface of this host",
            f"Unset it, or name one of {', '.join(known)}.",
        )
    name = socket.gethostname()
    remedy = f"Add a line to /etc/hosts with this host's address and its name, or else `127.0.0.1 {name}`."
    addresses = _resolve_in_time(name)
    if addresses is None:
        return Finding("warn", f"looking up {name} takes over {_PATIENCE} s, for each new group", remedy)
    if not addresses:
        return Finding("warn", f"{name} does not resolve, so nothing can reach this host by its name", remedy)
    if not (own := [address for address in addresses if _network.is_own(address)]):
        return Finding("warn", f"{name} resolves to {addresses[0]}, which is not this host's", remedy)
    return Finding("ok", f"{name} is {own[0]}")


def _resolve_in_time(name: str) -> list[str] | None:
    """A look-up cannot be interrupted, so one that is late is left behind."""
    answers: list[list[str]] = []
    thread = threading.Thread(target=lambda: answers.append(_network.resolve(name)), daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return answers[0] if answers else None
