"""The hardware and versions that a result belongs to."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from commands import BenchError, output_of


def two_cores() -> list[int]:
    """Two CPUs that we may use, and that are not threads of one core."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) < 2:
        raise BenchError("the benchmark needs two cores")
    return list(cores.values())[:2]


def describe() -> dict[str, str]:
    model = re.search(r"^Model name:\s*(.*)", output_of(["lscpu"], {"LC_ALL": "C"}), re.MULTILINE)
    facts = {
        "CPU": f"{model[1] if model else 'unknown'}, {platform.machine()}",
        "usable CPUs": str(len(os.sched_getaffinity(0))),
        "memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB",
        "load before the run": f"{os.getloadavg()[0]:.1f}",
        "Linux": platform.release(),
        "Python": platform.python_version(),
    }
    for package in ("torch", "torchft", "instep"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts
