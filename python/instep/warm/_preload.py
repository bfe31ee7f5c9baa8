"""Does the imports of the record, and leaves out any whose outcome would not be a cold rank's."""

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import NoReturn

from instep.rank import _boot, _imports
from instep.source import _libraries
from instep.warm import _hazards, _rank_readers, _record, change_environment, differences, is_late

Changes = Mapping[str, str | None]


class Unusable(Exception):
    """The message completes "ranks start cold: ..."."""


@dataclass(frozen=True)
class _Import:
    environment: dict[str, str]  # as it began
    variables_read: set[str]


class Preloader:
    def __init__(self, record: str, left_out: list[str], start_over: Callable[[str], NoReturn]) -> None:
        """`start_over` replaces this process by one that leaves out one more module."""
        self._record = record
        self._position = 0
        self._left_out = left_out
        self._start_over = start_over
        self._at_start = dict(os.environ)
        self._descriptors = _hazards.open_descriptors()
        self._done: dict[str, _Import] = {}
        self._out_of_order: list[str] = []  # left out, though the ranks import them before torch
        self._package_folders: dict[str, int] = {}
        # What a forked rank needs to know.
        self.library_changes: dict[str, str | None] = {}
        self.library_path: list[str] = []
        self.known_path: set[str] = set()
        self.packages_with_torch: set[str] = set()

    def catch_up(self) -> None:
        while lines := self._new_lines():
            for line in lines:
                match ast.literal_eval(line.decode()):
                    case (module, container, changes, path):
                        self._follow(module, container, changes, path)

    def packages_have_changed(self) -> bool:
        return any(_modified(folder) != then for folder, then in self._package_folders.items())

    def _new_lines(self) -> list[bytes]:
        with open(self._record, "rb") as record:
            record.seek(self._position)
            *lines, _ = record.read().split(b"\n")
        self._position += sum(len(line) + 1 for line in lines)
        return lines

    def _follow(self, module: str, container: str, changes: Changes, path: list[str]) -> None:
        had_torch = "torch" in sys.modules
        if module not in _record.known:
            _record.known.add(module)
            if module == "torch" and not had_torch:
                self._require_order(container)
            if any(f"{module}.".startswith(f"{other}.") for other in self._left_out):
                self._out_of_order += [] if had_torch else [module]
                return
            self._use_path(path)
            if module in sys.modules or not _is_installed(_imports.find_elsewhere(module.partition(".")[0])):
                return
            if not had_torch:
                change_environment(changes)
            self._import(module)
        if module in self._done:
            self._require_same_variables(module, changes)

    def _require_order(self, container: str) -> None:
        package = container.partition(".")[0]
        if earlier := [name for name in self._out_of_order if name.partition(".")[0] != package]:
            raise Unusable(
                f"{earlier[0]} is imported before torch, and only a rank can import it; move it down"
            )

    def _use_path(self, path: list[str]) -> None:
        sys.path[:] = [*path, *(entry for entry in self.library_path if entry not in path)]
        for folder in set(path) - self.known_path:
            self.known_path.add(folder)
            if folder.endswith("-packages") or _libraries.holds_installed_packages(folder):
                _libraries.add_library(folder)
                self._package_folders[folder] = _modified(folder)

    def _import(self, module: str) -> None:
        def refuse_project_code(name: str) -> None:
            spec = None if "." in name else _imports.find_elsewhere(name)
            if spec is not None and not _is_installed(spec):
                self._leave_out(module, f"imports the project's {name}")

        done = self._done[module] = _Import(dict(os.environ), set())
        path = list(sys.path)
        _imports.install()
        _imports.observers.append(refuse_project_code)
        try:
            # A rank that needs a module which fails will try again, and show the error itself.
            with _noting_reads(done.variables_read), contextlib.suppress(Exception, SystemExit):
                importlib.import_module(module)
        finally:
            _imports.observers.remove(refuse_project_code)
        self.library_changes |= differences(done.environment, os.environ)
        self.library_path += [entry for entry in sys.path if entry not in path]
        if "torch" in sys.modules:
            self.packages_with_torch |= {"torch", module.partition(".")[0]} - sys.stdlib_module_names
        if hazard := _hazards.find_hazard(self._descriptors):
            self._leave_out(module, hazard)

    def _require_same_variables(self, module: str, changes: Changes) -> None:
        done, in_rank = self._done[module], {**self._at_start, **changes}
        for name in sorted(done.variables_read):
            if is_late(name) or in_rank.get(name) != done.environment.get(name):
                self._leave_out(module, f"reads {name}, which is not the same in every rank")

    def _leave_out(self, module: str, reason: str) -> NoReturn:
        if module == "torch":
            raise Unusable(f"importing torch {reason}")
        self._start_over(module)


def _is_installed(spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    torch = os.environ[_boot.TORCH_VARIABLE] + os.sep
    return all(place and (_libraries.is_library(place) or place.startswith(torch)) for place in places)


def _modified(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    kind = type(os.environ)
    stock = kind.__getitem__

    def get_and_note(environment: "os._Environ[str]", name: str) -> str:
        text = os.fsdecode(name)
        if not (text.startswith("_INSTEP_") or _rank_readers.can_read_again(sys._getframe(1))):
            names.add(text)
        return stock(environment, name)

    kind.__getitem__ = get_and_note  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = stock  # type: ignore[method-assign]
