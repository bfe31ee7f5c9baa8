"""Pickles a call's function, arguments and results, into memory that has no name."""

import io
import os
import pickle
import sys
from multiprocessing import context, reduction
from types import FunctionType
from typing import IO, Any

import cloudpickle

_MAIN = ("__main__", "__mp_main__")
_DEEPEST_NAME = 4

# In a rank: its copies of the descriptors that the arguments refer to.
received: list[int] = []


def new_file(name: str) -> IO[bytes]:
    return open(os.memfd_create(f"instep-{name}"), "w+b")


def read(descriptor: int) -> IO[bytes]:
    """A reader with a position of its own, since all copies of a descriptor share one."""
    return open(f"/proc/self/fd/{descriptor}", "rb")


def main_module() -> dict[str, str]:
    """How a rank imports our `__main__`, in multiprocessing's terms. Empty where it cannot."""
    main = sys.modules["__main__"]
    name, path = getattr(getattr(main, "__spec__", None), "name", None), getattr(main, "__file__", None)
    if name is not None:
        return {} if name.rpartition(".")[2] == "__main__" else {"init_main_from_name": name}
    # A shell's namespace may have a file, as after `%run` or `python -i`, and more than that file defines.
    is_shell = hasattr(sys, "ps1") or hasattr(main, "get_ipython")
    return (
        {"init_main_from_path": os.path.abspath(path)}
        if path and not is_shell and os.path.isfile(path)
        else {}
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by name what the other side can import, and the rest by value."""

    def __init__(self, file: IO[bytes], shared_main: bool) -> None:
        super().__init__(file)
        self._shared_main = shared_main

    def reducer_override(self, item: Any) -> Any:
        if self._shared_main and isinstance(item, FunctionType | type) and item.__module__ in _MAIN:
            found: Any = sys.modules.get(item.__module__)
            for name in item.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is item:
                return NotImplemented
        return super().reducer_override(item)


class _ArgumentPickler(_Pickler):
    """As in mp.spawn, tensors are shared, and queues, pipes and locks can be passed."""

    def __init__(self, file: IO[bytes], shared_main: bool) -> None:
        sharing = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **sharing}
        super().__init__(file, shared_main)
        self.descriptors: list[int] = []

    def dump(self, item: object) -> None:
        context.set_spawning_popen(self)
        try:
            super().dump(item)
        finally:
            context.set_spawning_popen(None)

    # multiprocessing's reducers call these two.
    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1

    class DupFd:
        def __init__(self, index: int) -> None:
            self._index = index

        def detach(self) -> int:
            return received[self._index]


def pack_call(file: IO[bytes], function: object, arguments: tuple[Any, ...], shared_main: bool) -> list[int]:
    """Returns the descriptors that the ranks need. They belong to the arguments."""

    def problem_of(item: object) -> Exception | None:
        try:
            _ArgumentPickler(io.BytesIO(), shared_main).dump(item)
        except Exception as error:
            return error
        return None

    pickler = _ArgumentPickler(file, shared_main)
    try:
        pickler.dump((function, arguments))
        file.flush()
    except Exception as error:
        parts = [("fn", function), *_parts_of("args", arguments)]
        name, item = next(((name, item) for name, item in parts if problem_of(item)), ("args", arguments))
        for _ in range(_DEEPEST_NAME):
            name, item = next((part for part in _parts_of(name, item) if problem_of(part[1])), (name, item))
        raise pickle.PicklingError(
            f"instep.spawn cannot send {name} (a {type(item).__name__}) to the ranks: {error}"
        ) from error
    return pickler.descriptors


def _parts_of(name: str, item: object) -> list[tuple[str, object]]:
    if isinstance(item, dict):
        return [(f"{name}[{key!r}]", value) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return [(f"{name}[{index}]", value) for index, value in enumerate(item)]
    if isinstance(item, FunctionType):
        cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
        used = {key: item.__globals__[key] for key in item.__code__.co_names if key in item.__globals__}
        used |= {key: cell.cell_contents for key, cell in cells}
        return [(f"{key}, which {name} uses", value) for key, value in used.items()]
    attributes = {} if isinstance(item, type) else getattr(item, "__dict__", {})
    return [(f"{name}.{key}", value) for key, value in attributes.items()]


def pack_result(file: IO[bytes], result: object, shared_main: bool) -> None:
    """By value, since the rank is about to end."""
    try:
        _Pickler(file, shared_main).dump(result)
    except Exception as error:
        raise pickle.PicklingError(
            f"the result cannot be sent to the caller of instep.spawn: {error}"
        ) from None
