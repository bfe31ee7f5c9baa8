"""What a kill and a checkpoint cost a Job."""

import statistics

from python_contenders import launch
from report import Ceiling

TITLE = "Recovery, two ranks on one host"
_LARGE_MIB = 512


def measure(launches: int) -> list[Ceiling]:
    def figures(mib: int) -> list[dict[str, float]]:
        return [launch("instep", 2, [str(mib)], 0, "recovery_ranks.py") for _ in range(launches)]

    small, large = figures(0), figures(_LARGE_MIB)
    base = statistics.median(run["recovery"] for run in small)
    return [
        Ceiling(
            "from a kill to the next committed step, small model",
            "s",
            [run["recovery"] for run in small],
            0.5,
        ),
        Ceiling(
            "more for each GiB of state",
            "s",
            [(run["recovery"] - base) * 1024 / _LARGE_MIB for run in large],
            2,
        ),
        Ceiling("a checkpoint's pause, in copies of the state", "×", [run["pause"] for run in large], 1),  # noqa: RUF001
    ]
