"""Counts what --nproc-per-node auto, cpu, gpu and xpu stand for."""

import os
import re
import subprocess
import sys

from instep.launch._messages import LaunchError

_MODULES = {"auto": "torch.accelerator", "gpu": "torch.cuda", "xpu": "torch.xpu"}
KINDS = ("cpu", *_MODULES)
_PATIENCE = 300  # importing torch from a cold network disk takes minutes

# _exit, because torch's teardown takes longer than the question.
_QUESTION = """
import os, torch
print("devices:", {0}.device_count() if {0}.is_available() else 0, flush=True)
os._exit(0)
"""


def count_devices(kind: str) -> int:
    if kind != "cpu" and (count := _ask_torch(_MODULES[kind])):
        return count
    if kind in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    raise LaunchError(f"--nproc-per-node {kind}: torch sees no {kind.upper()}; give a number, cpu or auto")


def _ask_torch(module: str) -> int:
    # In a child, so that the supervisor holds neither torch nor a device context.
    command = [sys.executable, "-P", "-c", _QUESTION.format(module)]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE, check=False
        )
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_PATIENCE} s"
    else:
        if answer := re.search(rb"devices: (\d+)", child.stdout):
            return int(answer[1])
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = reason or f"exit status {child.returncode}"
    raise LaunchError(f"torch could not count the devices ({reason}); give --nproc-per-node a number")
