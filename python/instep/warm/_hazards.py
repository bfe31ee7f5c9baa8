"""Finds what an import has left that a forked child could not have, or must not share."""

import contextlib
import os
import sys
import time


def open_descriptors() -> dict[str, str]:
    targets = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            targets[number] = os.readlink(f"/proc/self/fd/{number}")
    return targets


def find_hazard(own_descriptors: dict[str, str]) -> str:
    """Completes the sentence "importing it ...". Empty if a fork is safe."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return "initializes CUDA"
    # Even torch.cuda.is_available() opens the driver's device, after which CUDA fails in every child.
    for number, target in open_descriptors().items():
        if number not in own_descriptors and target not in (os.devnull, "/dev/urandom", "/dev/random"):
            return f"leaves {target} open"
    if _has_lasting_threads():
        return "starts a thread"
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return ""
    return "starts a process"


def _has_lasting_threads() -> bool:
    if _thread_count() == 1:
        return False
    # Some pools, such as OpenBLAS's, end before a fork and start again on need.
    if probe := os.fork():
        os.waitpid(probe, 0)
    else:
        os._exit(0)
    deadline = time.monotonic() + 0.5
    while _thread_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    return _thread_count() > 1


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))
