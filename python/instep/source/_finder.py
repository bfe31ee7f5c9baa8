"""Finds modules where they were at launch. What was not there then is looked for as usual."""

import os
import sys
from collections.abc import Sequence
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType

from instep._core import Snapshot, TooLarge
from instep.launch._messages import say
from instep.source import EDITABLES_VARIABLE, _libraries
from instep.source._current import ask

_stock_find_spec = FileFinder.find_spec
_met_folders: set[str] = set()
_editables: dict[str, str] = {}


def hook() -> None:
    # The stock classes stay, since pkgutil, pytest and others go by a finder's and a loader's type.
    FileFinder.find_spec = _find_spec  # type: ignore[method-assign, assignment]
    sys.path_hooks.append(_finder_for_lost_folder)
    sys.meta_path.append(_EditableFinder())


def reset() -> None:
    _met_folders.clear()
    _editables.clear()
    for line in os.environ.get(EDITABLES_VARIABLE, "").split("\n"):
        name, _, path = line.partition("=")
        _editables[name] = path
    for path in [path for path, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[path]


def _find_spec(finder: FileFinder, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
    live = _stock_find_spec(finder, name, target)
    if not ask(_cover, finder.path):
        return live
    origin = live.origin if live else None
    is_addition = ask(Snapshot.is_foreign_addition, origin) and not ask(Snapshot.has_file, origin)
    base = os.path.join(finder.path, name.rpartition(".")[2])
    frozen = _frozen_spec(name, base)
    if live is None or origin is None:
        return frozen or live
    if frozen and frozen.origin:
        # An extension module beside its source, or a package that the program has made, wins as usual.
        outranks = origin.endswith((*machinery.EXTENSION_SUFFIXES, "/__init__.py")) and not is_addition
        return live if origin == frozen.origin or outranks else frozen
    return None if is_addition and _hides_another(name, finder.path) else live


def _cover(snapshot: Snapshot, folder: str) -> bool:
    """Freezes a folder that the program has put on its path. Returns whether any of it is frozen."""
    if folder not in _met_folders:
        _met_folders.add(folder)
        if not snapshot.has_folder(folder) and _libraries.holds_installed_packages(folder):
            _libraries.add_library(folder)
            return False
        try:
            snapshot.cover(_libraries.search_in([folder]))
        except TooLarge as excess:
            say(f"{folder!r} is not frozen, since there are {excess} in it")
        except OSError as error:
            say(f"{folder!r} is not frozen, since it cannot be saved: {error.strerror}")
    return snapshot.has_folder(folder)


def _frozen_spec(name: str, base: str) -> ModuleSpec | None:
    for path, folders in ((os.path.join(base, "__init__.py"), [base]), (base + ".py", None)):
        if ask(Snapshot.has_file, path):
            loader = SourceFileLoader(name, path)
            return spec_from_file_location(name, path, loader=loader, submodule_search_locations=folders)
    if not ask(Snapshot.has_folder, base):
        return None
    portion = ModuleSpec(name, None)  # of a namespace package
    portion.submodule_search_locations = [base]
    return portion


def _hides_another(name: str, folder: str) -> bool:
    """A new queue.py beside the script would otherwise replace Python's own in the next worker."""
    folder = os.path.abspath(folder)
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    if "." in name or folder not in entries:
        return False
    later = entries[len(entries) - entries[::-1].index(folder) :]
    spec = PathFinder.find_spec(name, later)
    return spec is not None and spec.origin is not None


def _finder_for_lost_folder(path: str) -> FileFinder:
    if not ask(Snapshot.has_folder, path):
        raise ImportError("not a frozen folder", path=path)
    return FileFinder(
        path,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


class _EditableFinder:
    """The finder of an editable install gives up when its package has been moved. This one comes last."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        place = _editables.get(name)
        return _frozen_spec(name, place.removesuffix(".py")) if place else None
