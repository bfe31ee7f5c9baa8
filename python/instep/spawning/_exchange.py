"""One call, as its caller sees it: hands the function to each rank, and waits for the host's answer."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from instep.report import _logging
from instep.spawning import _parcels, _pool, _wire
from instep.spawning._streams import Stream
from instep.warm import is_late

_SECONDS_FOR_A_RANK = 30  # to take what it has asked for


class Exchange:
    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], size: int, flags: list[str]
    ) -> None:
        """Nothing is started yet. `wait` releases what this holds."""
        self.pids: list[int] = []
        self._size = size
        self._supervisor = 0
        self._arguments = arguments  # they own the descriptors
        main = _parcels.main_module()
        with contextlib.ExitStack() as held:
            self._call = held.enter_context(_parcels.new_file("call"))
            self._descriptors = _parcels.pack_call(self._call, function, arguments, bool(main))
            self._results = [held.enter_context(_parcels.new_file("result")) for _ in range(size)]
            self._streams = [
                held.enter_context(contextlib.closing(Stream(*it))) for it in (("stdout", 1), ("stderr", 2))
            ]
            address = f"instep-spawn-{os.urandom(16).hex()}"
            self._listener = held.enter_context(_wire.new_socket())
            self._listener.bind(f"\0{address}")
            self._listener.listen(socket.SOMAXCONN)
            self._held = held.pop_all()
        path = _pool.search_path()
        script = main.get("init_main_from_path")
        self._request = {
            "arguments": [*flags, f"--nproc-per-node={size}", "--", _pool.ENTRY, address],
            "variables": {
                name: value for name, value in os.environ.items() if is_late(name) and name[0] != "_"
            },
            "search_path": [script, *path] if script else path,
        }
        authkey = bytes(multiprocessing.current_process().authkey).hex()
        self._preparation = {
            "sys_path": path,
            "sys_argv": list(map(str, sys.argv)),
            "authkey": authkey,
            **main,
        }

    def wait(self, on_launch: Callable[[], None] = lambda: None) -> tuple[dict[str, Any], list[Any]]:
        """The host's answer and, after a success, the ranks' results."""
        with self._held:
            while (answer := self._try(host := _pool.take(self._size > 1), on_launch)) is None:
                # One that was idle may have been ended meanwhile, and then nothing has started.
                if self._supervisor or not host.served:
                    return {"status": 1}, []
            return answer, [_result_in(file.fileno()) for file in self._results if answer["status"] == 0]

    def _try(self, host: _pool.Host, on_launch: Callable[[], None]) -> dict[str, Any] | None:
        """None if the host has died."""
        answer, interruption = None, None
        try:
            with contextlib.suppress(ConnectionError):
                _wire.send(host.link, self._request, [stream.hosts_end for stream in self._streams])
            try:
                answer = self._follow(host, on_launch)
            except KeyboardInterrupt as first:
                if not self._supervisor:
                    raise
                interruption = first
                self._signal(signal.SIGINT)
                answer = self._follow(host, on_launch)
        except BaseException:
            self._signal(signal.SIGKILL)  # its keeper clears up
            host.process.terminate()  # it may still be compiling the guard
            raise
        finally:
            if answer is None or answer.get("stale"):
                host.close()
            else:
                _pool.give_back(host)
        if interruption:
            raise interruption
        return answer

    def _signal(self, number: int) -> None:
        if self._supervisor:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._supervisor, number)

    def _follow(self, host: _pool.Host, on_launch: Callable[[], None]) -> dict[str, Any] | None:
        with contextlib.ExitStack() as ranks:
            askers: dict[int, socket.socket] = {}
            pipes = {stream.pipe: stream for stream in self._streams if stream.pipe is not None}
            while True:
                poller = select.poll()
                for descriptor in (host.link.fileno(), self._listener.fileno(), *pipes, *askers):
                    poller.register(descriptor, select.POLLIN)
                for descriptor, _ in poller.poll():
                    if descriptor in pipes:
                        pipes[descriptor].forward()
                    elif descriptor in askers:
                        self._serve(askers.pop(descriptor))
                    elif descriptor == self._listener.fileno():
                        asker = ranks.enter_context(self._listener.accept()[0])
                        if _wire.is_own_user(asker):
                            askers[asker.fileno()] = asker
                        else:
                            asker.close()
                    elif (message := _wire.receive(host.link)[0]) is None or "status" in message:
                        return message
                    elif "event" in message:
                        _logging.log(*message["event"])
                    elif "pids" in message:
                        self.pids = message["pids"]
                        on_launch()
                    else:
                        self._supervisor = message["supervisor"]

    def _serve(self, asker: socket.socket) -> None:
        # If the rank has died, its supervisor says so.
        with asker, contextlib.suppress(ConnectionError, TimeoutError):
            asker.settimeout(_SECONDS_FOR_A_RANK)
            if (rank := _wire.receive(asker)[0]) in range(self._size):
                files = [self._call.fileno(), self._results[rank].fileno()]
                _wire.send(asker, self._preparation, [*files, *self._descriptors])


def _result_in(descriptor: int) -> Any:
    """None from a rank that left by `sys.exit(0)`."""
    with _parcels.read(descriptor) as file:
        return pickle.load(file) if os.fstat(descriptor).st_size else None
