"""A rank of `instep.spawn`: fetches the function from the caller, runs it, and leaves the result."""

import atexit
import ctypes
import gc
import multiprocessing.spawn
import os
import pickle
import sys
import threading
from typing import Any, NoReturn

from instep.rank import _ending, _link
from instep.source._libraries import is_library
from instep.spawning import _parcels, _wire

_libc = ctypes.CDLL(None)


def run_rank(address: str) -> NoReturn:
    pid, status = os.getpid(), 0
    namespaces: list[dict[str, Any]] = []
    try:
        _call(address, namespaces)
    except SystemExit as exiting:
        status = _status_of(exiting)
    except BaseException as error:
        status = 1
        sys.last_type, sys.last_value = type(error), error
        sys.last_traceback = error.__traceback__ = _link.without_launcher(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    if os.getpid() == pid:
        _shut_down(namespaces)
    os._exit(status)


def _call(address: str, namespaces: list[dict[str, Any]]) -> None:
    pid, rank = os.getpid(), int(os.environ["RANK"])
    with _wire.new_socket() as link:
        link.connect(f"\0{address}")
        if not _wire.is_own_user(link):
            raise ConnectionError("the caller of instep.spawn belongs to another user")
        _wire.send(link, rank)
        preparation, descriptors = _wire.receive(link)
    if preparation is None:
        raise ConnectionError("the caller of instep.spawn has gone")
    call, result, *_parcels.received = descriptors
    os.ftruncate(result, 0)  # an earlier attempt may have left one
    preparation["authkey"] = bytes.fromhex(preparation["authkey"])

    # This makes a script that calls `spawn` as it is imported fail, as it does under multiprocessing.
    process: Any = multiprocessing.current_process()
    process._inheriting = True
    multiprocessing.spawn.prepare(preparation)
    with _parcels.read(call) as file:
        function, arguments = pickle.load(file)
    del process._inheriting
    os.close(call)
    namespaces.append(getattr(function, "__globals__", {}))

    value = function(rank, *arguments)
    if os.getpid() == pid:
        with open(f"/proc/self/fd/{result}", "wb") as file:
            _parcels.pack_result(file, value, any(key.startswith("init_main") for key in preparation))


def _status_of(exiting: SystemExit) -> int:
    if exiting.code is None or isinstance(exiting.code, int):
        return (exiting.code or 0) & 0xFF
    print(exiting.code, file=sys.stderr)
    return 1


def _shut_down(namespaces: list[dict[str, Any]]) -> None:
    """Python's shutdown, except that installed modules are not taken apart, which is slow."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Daemon threads must not trip over what is cleared.
    threading.excepthook = lambda _: None
    sys.setswitchinterval(1000)
    _ending.flush_files()
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    for namespace in (*namespaces, *modules):
        if isinstance(file := namespace.get("__file__"), str) and not is_library(file):
            namespace.update(dict.fromkeys(name for name in namespace if not name.startswith("__")))
    gc.collect()
    _ending.flush_files()
    _libc.fflush(None)
