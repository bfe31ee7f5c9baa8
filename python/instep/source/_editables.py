"""Finds the source of editable installs, which need not be on `sys.path`."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit


def find_editables(search_path: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The path of each top-level module, by name, and the folders of projects that do not name theirs."""
    modules: dict[str, str] = {}
    projects = []
    for metadata, project in _editable_installs(search_path):
        try:
            names = (metadata / "top_level.txt").read_text(encoding="utf-8").split()
        except (OSError, ValueError):
            names = []
        found = {name: path for name in names if (path := _path_of(name))}
        modules |= found
        if not names or len(found) < len(names):
            projects.append(project)
    return modules, projects


def _editable_installs(search_path: Sequence[str]) -> Iterator[tuple[Path, str]]:
    for folder in search_path:
        try:
            names = os.listdir(folder) if os.path.basename(folder).endswith("-packages") else []
        except (OSError, TypeError):
            continue
        for name in names:
            if name.endswith(".dist-info") and not name.startswith("instep-"):
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                    with open(os.path.join(folder, name, "direct_url.json"), "rb") as file:
                        origin = json.load(file)
                    if origin["dir_info"]["editable"]:
                        project = unquote(urlsplit(origin["url"]).path, errors="surrogateescape")
                        yield Path(folder, name), project


def _path_of(name: str) -> str | None:
    """None for a namespace package, which has no one place."""
    spec = _find_spec(name) if name.isidentifier() else None
    if spec is None or spec.origin is None or not spec.has_location:
        return None
    return spec.origin if spec.submodule_search_locations is None else os.path.dirname(spec.origin)


def _find_spec(name: str) -> ModuleSpec | None:
    # A broken install matters only to a program that imports it.
    with contextlib.suppress(Exception):
        return find_spec(name)
    return None
