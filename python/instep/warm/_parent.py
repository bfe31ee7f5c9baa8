"""Follows the record, and forks what the supervisor asks for. The other end is supervisor/warm_parent.cpp."""

import gc
import os
import select
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from instep import _core
from instep.rank import _boot, _link
from instep.warm import ENTRY, _child, _record
from instep.warm._preload import Preloader, Unusable

_SECONDS_BETWEEN_READS = 0.1
_MOST_LEFT_OUT = 8  # each costs all the imports again
_MOST_BYTES = 2**20


def serve(record: str, left_out: list[str]) -> Callable[[], None]:
    """Returns only in a forked rank, with the function that runs its program."""
    supervisor, environment, folder = os.getppid(), dict(os.environ), os.getcwd()
    link = socket.socket(fileno=os.dup(0))
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    os.close(nothing)

    def start_over(module: str) -> NoReturn:
        if len(left_out) == _MOST_LEFT_OUT:
            _refuse(
                link, record, f"{module} and {len(left_out)} other modules cannot be imported ahead of time"
            )
        os.dup2(link.fileno(), 0)
        os.chdir(folder)
        arguments = ["-u", ENTRY, record, " ".join([*left_out, module]), *sys.orig_argv[5:]]
        os.execve(sys.executable, [sys.executable, *arguments], environment)

    _link.hook()
    _boot.hook_torch()
    preloader = Preloader(record, left_out, start_over)
    while True:
        try:
            request, streams = _next_request(link, preloader)
        except Unusable as error:
            _refuse(link, record, str(error))
        if not streams:
            link.send(_readiness(preloader))
        elif _core.fork_for(supervisor):
            return _child.begin(link, request, streams, preloader)
        for stream in streams:
            os.close(stream)


def _next_request(link: socket.socket, preloader: Preloader) -> tuple[bytes, list[int]]:
    while True:
        waiting = select.select([link], [], [], _SECONDS_BETWEEN_READS)[0]
        # Before the request is taken, since an import may make this process start over. But never between
        # the forks of one attempt, which the supervisor waits for.
        if not waiting or link.recv(1, socket.MSG_PEEK) == b"r":
            preloader.catch_up()
        if waiting:
            request, streams, _, _ = socket.recv_fds(link, _MOST_BYTES, 3)
            if not request:
                os._exit(0)
            return request, streams


def _readiness(preloader: Preloader) -> bytes:
    if "torch.distributed.distributed_c10d" not in sys.modules:
        return b"no:"
    if preloader.packages_have_changed():
        return b"no:packages have been installed or removed since the first start"
    from instep.rank import _guard

    _guard.load()
    _child.prepare()
    # A collection would write to every object, and so copy all of these pages in each rank.
    gc.freeze()
    return b"yes"


def _refuse(link: socket.socket, record: str, reason: str) -> NoReturn:
    """Gives torch's memory back, and keeps the answer for when it is asked for."""
    _record.append(record, _record.UNUSABLE)
    os.dup2(link.fileno(), 0)
    answer = "import os, sys; os.read(0, 64) and os.write(0, os.fsencode(sys.argv[1])) and os.read(0, 64)"
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", answer, f"no:{reason}"])
