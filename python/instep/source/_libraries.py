"""Tells the project's files from those of Python and of installed packages, which are never frozen."""

import os
import sys

from instep._core import Search

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_folders = tuple(
    os.path.join(spelling, "")
    for folder in (os.path.dirname(os.__file__), os.path.dirname(sys.executable or ""), _OWN_FOLDER)
    if folder
    for spelling in (folder, os.path.realpath(folder))
)


def is_library(path: str) -> bool:
    """Goes by the name alone, since every import asks."""
    path += "/"
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_folders)


def holds_installed_packages(folder: str) -> bool:
    """As after `pip install --target`."""
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except (OSError, ValueError):
        return False


def add_library(folder: str) -> None:
    global _folders
    _folders += (os.path.join(folder, ""),)


def search_in(roots: list[str]) -> Search:
    return Search(roots, [folder[:-1] for folder in _folders], os.path.realpath(os.path.expanduser("~")))
