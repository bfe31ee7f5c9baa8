"""Turns a fork of the warm parent into the process that the supervisor asked for."""

import builtins
import functools
import importlib
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from instep.rank import _boot
from instep.source import _main
from instep.warm import _rank_readers, _record, change_environment, differences, without_late_variables
from instep.warm._preload import Preloader

# What instep itself imports in every rank, or in one that fails.
_OWN_MODULES = (
    *("rank._errors", "rank._seeds", "spawning._rank"),
    *("source._current", "source._finder", "source._loader", "source._tracebacks"),
)


def prepare() -> None:
    for module in _OWN_MODULES:
        importlib.import_module(f"instep.{module}")


def begin(
    link: socket.socket, request: bytes, streams: list[int], preloader: Preloader
) -> Callable[[], None]:
    try:
        link.send(str(os.getpid()).encode())
    except OSError:
        os._exit(1)  # the supervisor has stopped waiting, and has started another
    link.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    count, *words = map(os.fsdecode, request.split(b"\0"))
    argv = words[: int(count)]
    environment = dict(entry.partition("=")[::2] for entry in words[int(count) :])
    if os.path.basename(argv[0]) == "instep-store":
        _serve_store(argv[1])

    expected = without_late_variables(os.environ)
    change_environment(differences(os.environ, environment) | preloader.library_changes)
    _rank_readers.read_again()
    threading.main_thread()._native_id = os.getpid()  # type: ignore[attr-defined]
    importlib.invalidate_caches()
    sys.orig_argv, sys.argv = argv, argv[2:]
    _boot.start()
    run = _program(argv[2:])
    _check_at_import_of_torch(
        preloader, expected, functools.partial(_start_cold, argv, environment, os.getcwd())
    )
    return run


def _serve_store(host: str) -> NoReturn:
    try:
        with socket.socket(fileno=os.dup(0)) as listener:
            port = listener.getsockname()[1]
        _store = sys.modules["torch.distributed"].TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=os.dup(0)
        )
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _program(words: list[str]) -> Callable[[], None]:
    """Sets `sys.argv` and `sys.path` as `python WORDS` does."""
    run: Callable[[], None]
    match words:
        case ["-m", module, *arguments]:
            sys.argv, first = ["-m", *arguments], os.getcwd()
            run = functools.partial(runpy._run_module_as_main, module)  # type: ignore[attr-defined]
        case ["-c", code, *arguments]:
            sys.argv, first = ["-c", *arguments], ""
            run = lambda: exec(code, vars(sys.modules["__main__"]))  # noqa: E731
        case _:
            script = words[0]
            is_file = not (os.path.isdir(script) or script.endswith((".zip", ".pyz")))
            sys.argv, first = words, _main.script_folder(script) if is_file else os.path.abspath(script)
            run = functools.partial(_main.run_script, script)
    sys.path[:] = _FIRST_PATH if sys.flags.safe_path else [first, *_FIRST_PATH]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return run


def _check_at_import_of_torch(
    preloader: Preloader, expected: dict[str, str], start_cold: Callable[[], None]
) -> None:
    """By then the program must have set the variables that the parent's torch was imported with."""
    stock, checked = builtins.__import__, False

    def import_and_check(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        nonlocal checked
        if not checked and level == 0 and name.partition(".")[0] in preloader.packages_with_torch:
            checked = True
            if builtins.__import__ is import_and_check:
                builtins.__import__ = stock
            if without_late_variables(os.environ) != expected or not preloader.known_path.issuperset(
                sys.path
            ):
                start_cold()
            sys.path += [entry for entry in preloader.library_path if entry not in sys.path]
        return stock(name, globals, locals, fromlist, level)

    builtins.__import__ = import_and_check


def _start_cold(argv: list[str], environment: dict[str, str], folder: str) -> NoReturn:
    _record.append(environment.pop(_boot.RECORD_VARIABLE), _record.STALE)
    os.chdir(folder)
    os.execve(argv[0], argv, environment)


_FIRST_PATH = list(sys.path)
