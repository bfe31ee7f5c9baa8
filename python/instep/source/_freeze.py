"""Saves the project's Python files in a run's directory."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from instep import _core
from instep.launch._messages import say
from instep.launch._requeue import Lineage
from instep.source import EDITABLES_VARIABLE, FOLDER, VARIABLE
from instep.source._command import find_script
from instep.source._editables import find_editables
from instep.source._libraries import holds_installed_packages, is_library, search_in
from instep.source._origin import Origin
from instep.source._pruning import prune_older_than

# A run inside a frozen run must not inherit the outer one's source.
UNFROZEN = {VARIABLE: "", EDITABLES_VARIABLE: ""}

_latest_folder = ""


def search_path_for(argv: Sequence[str]) -> list[str]:
    """The command's script, and the folders that it is expected to import from."""
    script, run_directly = find_script(argv)
    own = _with_its_folder(script) if script else []
    # Our first entry is the folder of the `instep` program, or the working directory.
    inherited = sys.path if sys.flags.safe_path else sys.path[1:]
    return [*own, *([] if run_directly else [os.curdir]), *inherited]


def freeze(
    run_dir: str | Path,
    search_path: Sequence[str],
    main: str | Path | None = None,
    lineage: Lineage | None = None,
) -> dict[str, str]:
    """Returns the variables that give a process the saved text. If it cannot be saved, says why."""
    global _latest_folder
    launched = time.time_ns()
    try:
        folder = os.path.abspath(os.path.join(run_dir, FOLDER))
        entries = [*(_with_its_folder(os.fspath(main)) if main else []), *search_path]
        modules, projects = find_editables(search_path)
        roots = _project_entries([*entries, *modules.values(), *projects])
        editables = "\n".join(f"{name}={path}" for name, path in modules.items())
        Origin.erase(folder)
        _core.freeze(folder, search_in(roots), _latest_folder)
        owner, restarts = (lineage.name, lineage.restarts) if lineage else ("", 0)
        origin = Origin(launched, [os.path.realpath(root) for root in roots], editables, owner, restarts)
        origin.write(folder)
    except _core.TooLarge as excess:
        problem = f"there are {excess} in {', '.join(filter(os.path.isdir, roots))}"
    except OSError as error:
        problem = f"it cannot be saved in {run_dir}: {error.strerror}"
    else:
        _latest_folder = folder
        prune_older_than(Path(folder, "launch.tar"))
        return origin.variables(folder)
    say(f"the source is not frozen, since {problem}; edits will reach this run (--no-freeze hides this)")
    return dict(UNFROZEN)


def _with_its_folder(script: str) -> list[str]:
    return [script] if os.path.isdir(script) else [script, os.path.dirname(os.path.realpath(script))]


def _project_entries(entries: Sequence[object]) -> list[str]:
    """Leaves out libraries. The first entry may be a script, which needs no `.py`."""
    paths = [str(Path(entry).absolute()) for entry in entries if isinstance(entry, str)]
    script = paths[0] if paths and os.path.isfile(paths[0]) and not _is_archive(paths[0]) else ""
    own = _with_its_folder(script) if script else []
    return [
        path
        for path in dict.fromkeys(paths)
        if not is_library(path)
        and (
            path in own
            or path.endswith(".py")
            or (os.path.isdir(path) and not holds_installed_packages(path))
        )
    ]


def _is_archive(path: str) -> bool:
    return path.endswith((".zip", ".pyz", ".egg", ".whl", ".pyc"))
