"""Messages, with descriptors, between the caller and its host or its ranks."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

_MOST_DESCRIPTORS = 200  # in one packet; the kernel's limit is 253
_MOST_BYTES = 32 * 1024


def new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(None)  # whatever the program's default
    return link


def is_own_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def send(link: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode()
    while data or descriptors:
        piece, data = data[:_MOST_BYTES], data[_MOST_BYTES:]
        batch, descriptors = descriptors[:_MOST_DESCRIPTORS], descriptors[_MOST_DESCRIPTORS:]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(batch)}i", *batch))]
        link.sendmsg(
            [b"+" if data or descriptors else b".", piece], rights if batch else [], socket.MSG_NOSIGNAL
        )


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """The message is None once the peer has gone."""
    data, descriptors = b"", []
    while True:
        try:
            packet, batch, flags, _ = socket.recv_fds(link, _MOST_BYTES + 1, _MOST_DESCRIPTORS)
        except ConnectionError:
            return None, []
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to receive the arguments of instep.spawn; raise `ulimit -n`")
        if not packet:
            return None, []
        for descriptor in batch:
            os.set_inheritable(descriptor, False)
        data += packet[1:]
        descriptors += batch
        if packet.startswith(b"."):
            return json.loads(data), descriptors
