"""The backends whose calls return before they finish, each with its device."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest


@functools.cache
def has_gpu():
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return shutil.which("nvidia-smi") and subprocess.run(probe, timeout=60, check=False).returncode == 0


def require(backend):
    if backend == "nccl" and not has_gpu():
        pytest.skip("needs a GPU")


def prepare(backend, rank):
    """In a rank. Returns its device, which is now the current one."""
    import torch

    if backend == "nccl":
        # Ranks may share a GPU if they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        device = torch.device("cuda", 0)
    elif backend == "nccl_like_gpu":
        import nccl_like.gpu

        device = torch.device("pretend", rank)
    else:
        if backend == "nccl_like":
            import nccl_like  # noqa: F401
        return torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    return device


def outrun_and_kill(victim, rank):
    """All ranks call it. The others' hosts get well past the victim's next call before it dies."""
    if rank == victim:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    elif pretend := sys.modules.get("nccl_like.gpu"):
        pretend.run_ahead()
