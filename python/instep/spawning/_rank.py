"""A rank of `instep.spawn`: fetches the function from the caller, runs it, and leaves the result."""

import atexit
import ctypes
import gc
import itertools
import multiprocessing.spawn
import os
import pickle
import sys
import threading
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from instep.rank import _ending, _link
from instep.source._libraries import is_library
from instep.spawning import _parcels, _wire

_LASTING = (ModuleType, type, FunctionType, BuiltinFunctionType, str, int, float)
_libc = ctypes.CDLL(None)


def run_rank(address: str) -> NoReturn:
    pid, status, inherited = os.getpid(), 0, len(sys.modules)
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
        # Newer modules come last. Merely looking at the warm parent's would copy their pages.
        modules = [
            sys.modules["__main__"],
            *itertools.islice(reversed(sys.modules.values()), max(len(sys.modules) - inherited, 0)),
        ]
        _shut_down([*namespaces, *(getattr(module, "__dict__", {}) for module in modules)])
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
    # `list` would let the collector run between items, and that may run a finalizer.
    for finalizer, registered in weakref.finalize._registry.copy().items():  # type: ignore[attr-defined]
        if getattr(registered.func, "__module__", "") == "torch.library":
            finalizer.atexit = False  # it only takes operators out of the dispatcher
    atexit._run_exitfuncs()
    # Daemon threads must not trip over what is cleared.
    threading.excepthook = lambda _: None
    sys.setswitchinterval(1000)
    _ending.flush_files()
    for namespace in namespaces:
        if isinstance(file := namespace.get("__file__"), str) and not is_library(file):
            # The newest first, since its finalizer may use the older ones.
            for name in reversed(list(namespace)):
                if not name.startswith("__") and not issubclass(type(namespace.get(name)), _LASTING):
                    namespace[name] = None
    gc.collect()
    _ending.flush_files()
    _libc.fflush(None)
