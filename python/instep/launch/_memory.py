"""How much memory this process could still take."""

import contextlib
from pathlib import Path


def free_bytes() -> int:
    """By the machine, and by each cgroup that this process is in."""
    free = _number_after("MemAvailable:", Path("/proc/meminfo")) * 1024 or 2**62
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers in ("", "memory"):
                root = Path("/sys/fs/cgroup", controllers)
                folder = root / own.lstrip("/")
                free = min(
                    free, *(_room_in(it) for it in (folder, *folder.parents) if it.is_relative_to(root))
                )
    return free


def _room_in(cgroup: Path) -> int:
    for limit, usage in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
        with contextlib.suppress(OSError, ValueError):
            room = int((cgroup / f"memory.{limit}").read_text()) - int(
                (cgroup / f"memory.{usage}").read_text()
            )
            # The kernel gives cached files up when it must.
            return room + sum(
                _number_after(it, cgroup / "memory.stat") for it in ("inactive_file", "active_file")
            )
    return 2**62


def _number_after(word: str, path: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = path.read_text().split()
        return int(words[words.index(word) + 1])
    return 0
