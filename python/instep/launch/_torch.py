"""Finds the user's torch without importing it, which would take seconds."""

import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from instep.launch._messages import LaunchError

_OLDEST = (2, 11)
_INSTALL = "`pip install 'torch>={}.{}'`".format(*_OLDEST)


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    git_version: str

    @property
    def include(self) -> Path:
        return self.folder / "include"

    @property
    def lib(self) -> Path:
        return self.folder / "lib"


def find_torch() -> Torch:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise LaunchError(f"torch is not installed for {sys.executable}; run {_INSTALL}")
    folder = Path(spec.origin).parent.resolve()
    try:
        text = (folder / "version.py").read_text(errors="replace")
    except OSError:
        text = ""
    version = _constant(text, "__version__")
    release = re.match(r"(\d+)\.(\d+)", version)
    if not release:
        raise LaunchError(f"{spec.origin} is not a complete torch; remove it, or run {_INSTALL}")
    if (int(release[1]), int(release[2])) < _OLDEST:
        raise LaunchError(f"torch {version} is too old; run {_INSTALL}")
    return Torch(folder, version, _constant(text, "git_version"))


def require_headers(torch: Torch) -> None:
    if not (torch.include / "torch/csrc/distributed/c10d/ProcessGroup.hpp").is_file():
        raise LaunchError(
            f"the torch in {torch.folder} has no headers for torch.distributed; "
            "install an official wheel, or build torch with USE_DISTRIBUTED=1"
        )


def _constant(source: str, name: str) -> str:
    found = re.search(rf"""^{name}\b[^=\n]*=\s*["'](.*?)["']""", source, re.MULTILINE)
    return found[1] if found else ""
