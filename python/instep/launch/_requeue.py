"""Recognises a command again after Slurm has requeued its job."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instep.launch import _slurm
from instep.launch._folders import runs_folder
from instep.launch._messages import LaunchError, say

_CLAIMS = "launches"
_REPEATED = "repeated"


@dataclass(frozen=True)
class Lineage:
    """A command of a Slurm job."""

    name: str  # the same after a requeue
    restarts: int
    launch: str  # the same only on the hosts of this launch


def lineage_of(command: Sequence[str], *, has_other_hosts: bool = False) -> Lineage | None:
    """instep's own flags do not count, since they may name the nodes."""
    job = _slurm.current_job()
    if job is None:
        return None
    import hashlib

    variables = os.environ
    if has_other_hosts and (step := _slurm.current_step()) and step.tasks > 1:
        task, launch = "", f"step-{step.id}-{variables.get('SLURM_SRUN_COMM_PORT', '')}"
    else:
        task, launch = variables.get("SLURM_PROCID", ""), os.urandom(8).hex()
    words = [variables.get("SLURM_CLUSTER_NAME", ""), task, os.getcwd(), *command]
    digest = hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:8]
    return Lineage(f"slurm-{job.id}-{digest}", job.restarts, launch)


def claim_directory(lineage: Lineage | None) -> Path | None:
    """None if the job runs the command more than once, since each could be given the other's state."""
    if lineage is None:
        return None
    try:
        directory = runs_folder() / lineage.name
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        claims = directory / _CLAIMS
        claims.mkdir(exist_ok=True)
        claim = claims / str(lineage.restarts)
        with contextlib.suppress(FileExistsError):
            claim.symlink_to(lineage.launch)  # atomic on NFS too
        if os.readlink(claim) != lineage.launch:
            (claims / _REPEATED).touch()
        elif not (lineage.restarts and (claims / _REPEATED).exists()):
            return directory
        problem = "this job runs the same command more than once"
    except (OSError, LaunchError) as error:
        problem = str(error)
    if lineage.restarts:
        say(
            f"the run directory from before the requeue is not used, since {problem}; name one with --run-dir"
        )
    return None
