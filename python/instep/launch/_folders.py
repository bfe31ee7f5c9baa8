"""Where instep keeps its files."""

import os
from pathlib import Path

from instep.launch._messages import LaunchError


def runs_folder() -> Path:
    return _base("XDG_STATE_HOME", ".local/state") / "instep" / "runs"


def cache_folder() -> Path:
    if chosen := os.environ.get("INSTEP_CACHE_DIR"):
        return Path(chosen).absolute()
    return _base("XDG_CACHE_HOME", ".cache") / "instep" / "guard"


def _base(variable: str, under_home: str) -> Path:
    # The XDG specification counts a relative path as none.
    if os.path.isabs(chosen := os.environ.get(variable, "")):
        return Path(chosen)
    try:
        return Path.home() / under_home
    except RuntimeError:
        raise LaunchError(f"this user has no home directory; set {variable}") from None
