"""Runs a script as `__main__` from its frozen text."""

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from importlib.machinery import FileFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from instep._core import Snapshot, calling_result_of
from instep.source._current import ask
from instep.source._loader import note_load


def run_script(path: str) -> None:
    """As `python PATH` does, in a new `__main__`. The caller sets `sys.argv` and `sys.path`."""
    import pkgutil
    import runpy

    file = _absolute(path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if pkgutil.get_importer(file) is None:
        _prepare(main, file)()
    else:  # a folder or a zip file
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]


def script_folder(path: str) -> str:
    """What `python PATH` puts first on `sys.path`, with links as they were at launch."""
    return os.path.dirname(ask(Snapshot.real_path, path) or os.path.realpath(path))


def intercept_edited_script() -> None:
    """While `python SCRIPT` starts: makes it run the frozen text if the live file has another.

    Python reads a script in C. But if the path has an importer, as a folder does, it calls runpy instead.
    """
    main, argv = sys.modules["__main__"], getattr(sys, "argv", [])
    is_starting = not hasattr(main, "__file__") and argv and sys.orig_argv[-len(argv) :] == argv
    if not is_starting or not note_load(file := _absolute(argv[0])) or not ask(Snapshot.differs, file):
        return
    import runpy

    stock = runpy._run_module_as_main  # type: ignore[attr-defined]

    def take_over() -> Callable[[], object]:
        runpy._run_module_as_main = stock  # type: ignore[attr-defined]
        del sys.path_importer_cache[file]
        sys.path[:1] = [] if sys.flags.safe_path else [script_folder(file)]
        return _prepare(main, file)

    sys.path_importer_cache[file] = FileFinder(file)
    runpy._run_module_as_main = calling_result_of(take_over)  # type: ignore[attr-defined]


def _absolute(path: str) -> str:
    """Python does not normalize a script's path."""
    try:
        return os.path.join(os.getcwd(), path)
    except OSError:
        return path


def _prepare(main: ModuleType, file: str) -> Callable[[], object]:
    loader: SourceFileLoader | SourcelessFileLoader
    if file.endswith(".pyc"):
        loader = SourcelessFileLoader("__main__", file)
        code = loader.get_code("__main__")
    else:
        loader = SourceFileLoader("__main__", file)
        with io.open_code(file) as text:
            code = compile(text.read(), file, "exec", dont_inherit=True)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader)
    return functools.partial(exec, code or "", vars(main))
