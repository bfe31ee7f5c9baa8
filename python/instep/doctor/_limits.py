"""Checks the limits on files and memory that ranks would inherit."""

import os
import resource
import shutil
import tempfile

from instep.doctor._finding import Finding, describe_size
from instep.launch._folders import runs_folder
from instep.launch._memory import free_bytes

_MIB, _GIB = 2**20, 2**30
_USUAL_FILES, _FEWEST_FILES = 1024, 256


def _soft_limit(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def check_open_files() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"a process may have {soft}"
    if soft >= _USUAL_FILES:
        return Finding("ok", text)
    remedy = f"Run `ulimit -n {min(hard, 65536)}` before the job."
    if hard < _USUAL_FILES:
        remedy = (
            "Raise the hard limit too: nofile in /etc/security/limits.conf, LimitNOFILE for a systemd unit, "
            "or `docker run --ulimit nofile=65536`."
        )
    text += ", and a rank needs some for each peer, loader worker and batch in flight"
    return Finding("FAIL" if soft < _FEWEST_FILES else "warn", text, remedy)


def check_file_size() -> Finding:
    if (limit := _soft_limit(resource.RLIMIT_FSIZE)) is None:
        return Finding("ok", "no limit")
    return Finding(
        "FAIL" if limit < 256 * _MIB else "warn",
        f"limited to {describe_size(limit)}, which also holds for shared memory and checkpoints",
        "Run `ulimit -f unlimited` before the job, or raise fsize in /etc/security/limits.conf.",
    )


def check_run_folder() -> Finding:
    folder, remedy = runs_folder(), "Set XDG_STATE_HOME to another folder, or give each run a --run-dir."
    nearest = next(it for it in (folder, *folder.parents) if os.path.lexists(it))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Finding("FAIL", f"cannot write in {nearest}: {error.strerror}", remedy)
    free = shutil.disk_usage(nearest).free
    text = f"{folder}, with {describe_size(free)} free"
    return Finding("ok", text) if free >= _GIB else Finding("warn", text, remedy)


def check_memory() -> Finding:
    for flag, which in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if (limit := _soft_limit(which)) is not None:
            return Finding(
                "FAIL" if limit < 4 * _GIB else "warn",
                f"a process may map {describe_size(limit)}; torch and CUDA map far more than they use",
                f"Run `ulimit {flag} unlimited` before the job, and limit its memory with a cgroup.",
            )
    text = f"{describe_size(free := free_bytes())} available"
    if free >= 2 * _GIB:
        return Finding("ok", text)
    return Finding("warn", text, "Raise the job's limit, as with `sbatch --mem` or `docker run --memory`.")


def check_shared_memory() -> Finding:
    remedy = "Mount a larger one, as with `docker run --shm-size 8g`, or an emptyDir with `medium: Memory`."
    try:
        tempfile.TemporaryFile(dir="/dev/shm").close()
        free = shutil.disk_usage("/dev/shm").free
    except OSError as error:
        return Finding("warn", f"{error.strerror}; NCCL and torch's DataLoader need it", remedy)
    if free >= _GIB:
        return Finding("ok", f"{describe_size(free)} free")
    return Finding("warn", f"{describe_size(free)} free, little for NCCL and torch's DataLoader", remedy)


def check_locked_memory() -> Finding:
    if (limit := _soft_limit(resource.RLIMIT_MEMLOCK)) is None:
        return Finding("ok", "no limit")
    if not os.path.isdir("/dev/infiniband"):
        return Finding("ok", f"{describe_size(limit)}; only InfiniBand would need more")
    return Finding(
        "warn",
        f"limited to {describe_size(limit)}, and InfiniBand locks all of NCCL's buffers",
        "Set memlock to unlimited in /etc/security/limits.conf, or use `docker run --ulimit memlock=-1`.",
    )
