"""Notes how a run's source was frozen, so that a requeued job can take it up again."""

import contextlib
import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from instep.launch._requeue import Lineage
from instep.launch._runs import HOSTS
from instep.source import EDITABLES_VARIABLE, FOLDER, VARIABLE

_FILE = "origin.json"


@dataclass(frozen=True)
class Origin:
    launched: int
    roots: list[str]
    editables: str
    lineage: str = ""
    restarts: int = 0

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        return cls(**json.loads(Path(folder, _FILE).read_bytes()))

    @staticmethod
    def erase(folder: str | Path) -> None:
        Path(folder, _FILE).unlink(missing_ok=True)

    def write(self, folder: str | Path) -> None:
        """Comes last, and so vouches for the rest of the folder."""
        Path(folder, _FILE).write_text(json.dumps(asdict(self)))

    def variables(self, folder: str | Path) -> dict[str, str]:
        return {VARIABLE: f"{self.launched}:{folder}", EDITABLES_VARIABLE: self.editables}


def take_up(run_dir: Path, shared_dir: Path, lineage: Lineage) -> dict[str, str] | None:
    """The variables for the source from before the requeue. The job may have had other hosts then."""
    own = run_dir.absolute() / FOLDER
    for folder in (own, shared_dir / FOLDER, *sorted(shared_dir.glob(f"{HOSTS}/*/{FOLDER}"))):
        with contextlib.suppress(OSError, ValueError, TypeError):
            origin = Origin.read(folder)
            if origin.lineage == lineage.name and origin.restarts < lineage.restarts:
                (folder / "launch.tar").stat()
                if folder != own:
                    shutil.rmtree(own, ignore_errors=True)
                    shutil.copytree(folder, own, ignore=lambda *_: [_FILE], copy_function=_link_or_copy)
                    origin.write(own)
                return origin.variables(own)
    return None


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".tar"):  # archives are replaced whole, and never changed
        with contextlib.suppress(OSError):
            return os.link(source, target)
    shutil.copy2(source, target)
