"""Finds the newest state of a Job that is being made, and has every rank load it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall, Refused
from instep.resuming import _checkpoint, _folder
from instep.resuming._checkpoint import Checkpoint, Identity
from instep.resuming._folder import Folder

if TYPE_CHECKING:
    from instep.job._progress import Progress

_MOST_MISFITS = 6


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    path: Path | None  # unless it was in memory, or came from another host
    is_saved: bool  # on the disk of every host
    received: int = -1  # a descriptor of what came from another host, which the caller closes
    highest_generation: int = -1  # among the states that were passed over too


def find_state(
    job: "Progress", identity: Identity, folder: Folder, copy: int, *, locks: bool
) -> Found | None:
    """Rank 0 chooses between the donor's `copy`, a descriptor or -1, and the folder, which has a path."""
    in_memory = Path(f"/proc/self/fd/{copy}")
    checkpoint = None
    choice: dict[str, str] = {}
    if job.link.rank == 0:
        try:
            checkpoint, choice = _choose(job, identity, folder, in_memory if copy >= 0 else None, locks)
        except Exception as error:
            job.link.team.exchange(JobCall.START, json.dumps({"error": str(error)}).encode())
            raise
    choice = json.loads(job.link.team.exchange(JobCall.START, json.dumps(choice).encode())[0])
    if "error" in choice:
        echo = Refused(choice["error"])
        echo.add_note(f"{ECHO_PREFIX}raised on rank 0")
        raise echo
    if not choice:
        return None
    path = Path(choice["path"]) if choice["path"] else None
    if checkpoint is None:
        if _folder.digest_of(path or in_memory) != choice["digest"]:
            raise dist.DistError(
                f"{path or 'the copy'} is not the same for rank {job.link.rank} as for rank 0"
            )
        checkpoint = _folder.read(path or in_memory)
    return Found(checkpoint, path, is_saved=path is not None)


def require_fit(source: str, misfits: list[str]) -> None:
    if misfits:
        raise Refused(
            f"{source} does not fit this Job: {'; '.join(misfits[:_MOST_MISFITS])}. "
            "To start afresh, use another checkpoint_dir"
        )


def require_state_fits(
    job: "Progress", identity: Identity, checkpoint: Checkpoint, path: Path | None
) -> None:
    # A restart has the same script, so what differs in its config, such as a time, does not matter.
    config = identity.config if path else checkpoint["job"]["config"]
    source = f"checkpoint {path}" if path else "the state of the last attempt"
    require_fit(source, list(_checkpoint.misfits(job, config, checkpoint)))


def newest_on_this_host(
    folder: Folder, copy: Path | None, locks: bool
) -> tuple[Path | None, Checkpoint | None]:
    try:
        if locks:
            folder.lock()
        from_donor = _folder.read(copy) if copy else None
        return folder.newest(from_donor) or (copy, from_donor)
    except OSError as error:
        raise Refused(f"cannot keep checkpoints in {folder.path}: {error.strerror}") from None


def _choose(
    job: "Progress", identity: Identity, folder: Folder, copy: Path | None, locks: bool
) -> tuple[Checkpoint | None, dict[str, str]]:
    path, checkpoint = newest_on_this_host(folder, copy, locks)
    if path is None or checkpoint is None:
        return None, {}
    require_state_fits(job, identity, checkpoint, None if path is copy else path)
    return checkpoint, {"path": "" if path is copy else os.fspath(path), "digest": _folder.digest_of(path)}
