"""Runs code as soon as a module has run, before any other module can copy its functions."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}
# Each is told the name of a module that is about to be imported.
observers: list[Callable[[str], None]] = []


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    else:
        _callbacks.setdefault(name, []).append(callback)


def find_elsewhere(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
    return next(
        filter(None, (other.find_spec(name, path) for other in others if hasattr(other, "find_spec"))), None
    )


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()  # another finder may ask all of them again

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # importlib.util.find_spec asks too, and imports nothing.
        if (
            observers
            and (caller := sys._getframe(1).f_back)
            and caller.f_code.co_name == "_find_and_load_unlocked"
        ):
            for observer in tuple(observers):
                observer(name)
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_elsewhere(name, path)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                for callback in _callbacks.pop(module.__name__, ()):
                    callback(module)

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Puts our finder first, also when it is there already."""
    sys.meta_path[:] = [_finder, *(finder for finder in sys.meta_path if finder is not _finder)]


_finder = _Finder()
