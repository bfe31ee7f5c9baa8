"""Sums up the frozen source, so that hosts can tell whether they run the same program.

Programs copy their code into output folders, so a file counts only if an import could reach it: its folders
are packages, or are named by an import.
"""

import contextlib
import hashlib
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from instep.source import VARIABLE
from instep.source._origin import Origin

_LIST = "digests.txt"
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+[\w.]+[ \t]+)?import\b(?:[ \t]*\([^)]*|.*)", re.MULTILINE)


def source_terms(variables: Mapping[str, str]) -> dict[str, str]:
    """Also lists each file's digest beside the archive, for the user to compare."""
    folder = variables.get(VARIABLE, "").partition(":")[2]
    if not folder:
        return {"the frozen source": "none"}
    lines = [f"{digest}  {name}\n" for name, digest in sorted(_digests(folder, Origin.read(folder).roots))]
    listing = os.fsencode("".join(lines))
    with contextlib.suppress(OSError):
        Path(folder, _LIST).write_bytes(listing)
    return {"the frozen source": f"{_digest(listing)} ({len(lines)} file{'' if len(lines) == 1 else 's'})"}


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _digests(folder: str, roots: list[str]) -> set[tuple[str, str]]:
    files: dict[str, tuple[str, set[str]]] = {}  # by path: the digest, and the names that it imports
    with tarfile.open(os.path.join(folder, "launch.tar"), "r:") as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                text = file.read()
                names = re.findall(r"\w+", os.fsdecode(b" ".join(_IMPORT.findall(text))))
                files[os.path.join("/", member.name)] = _digest(text), set(names)

    waiting = {
        (path, name, frozenset(_plain_folders(root, name, files)))
        for root in roots
        for path, name in _below(root, files)
    }
    counted: set[tuple[str, str]] = set()
    imported: set[str] = set()
    while reached := {entry for entry in waiting if entry[2] <= imported}:
        waiting -= reached
        for path, name, _ in reached:
            counted.add((name, files[path][0]))
            imported |= files[path][1]
    return counted


def _below(root: str, files: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Each file's path, and its name from the root."""
    if root in files:
        yield root, os.path.basename(root)
    prefix = os.path.join(root, "")
    yield from ((path, path.removeprefix(prefix)) for path in files if path.startswith(prefix))


def _plain_folders(root: str, name: str, files: Mapping[str, object]) -> Iterator[str]:
    """The folders on the way to the file that are no packages."""
    for part in name.split("/")[:-1]:
        root = os.path.join(root, part)
        if os.path.join(root, "__init__.py") not in files:
            yield part
