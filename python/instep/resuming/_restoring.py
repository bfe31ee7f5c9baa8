"""Finds the newest state of a Job that is being made, and has every rank load it."""

import json
import os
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


def find_state(
    job: "Progress", identity: Identity, folder: Folder, copy: int, *, locks: bool
) -> tuple[Checkpoint, Path | None] | None:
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
    return checkpoint, path


def require_fit(source: str, misfits: list[str]) -> None:
    if misfits:
        raise Refused(
            f"{source} does not fit this Job: {'; '.join(misfits[:_MOST_MISFITS])}. "
            "To start afresh, use another checkpoint_dir"
        )


def _choose(
    job: "Progress", identity: Identity, folder: Folder, copy: Path | None, locks: bool
) -> tuple[Checkpoint | None, dict[str, str]]:
    try:
        if locks:
            folder.lock()
        from_donor = _folder.read(copy) if copy else None
        path, checkpoint = folder.newest(from_donor) or (copy, from_donor)
    except OSError as error:
        raise Refused(f"cannot keep checkpoints in {folder.path}: {error.strerror}") from None
    if path is None or checkpoint is None:
        return None, {}
    # A restart has the same script, so what differs in its config, such as a time, does not matter.
    config = checkpoint["job"]["config"] if path is copy else identity.config
    source = "the state of the last attempt" if path is copy else f"checkpoint {path}"
    require_fit(source, list(_checkpoint.misfits(job, config, checkpoint)))
    return checkpoint, {"path": "" if path is copy else os.fspath(path), "digest": _folder.digest_of(path)}
