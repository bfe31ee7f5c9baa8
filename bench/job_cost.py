"""What `instep.Job` adds to a step, and what a lost step costs."""

from python_contenders import launch
from report import Ceiling

TITLE = "Job, two ranks on one host"
# By their names in job_ranks.py.
_MODELS = {
    "small": "6 parameter tensors",
    "norms": "50 BatchNorm layers",
    "many": "4,000 parameter tensors",
    "mid": "25 million parameters in 200 tensors",
}
_ADDED_TO, _LOST_IN = ("small", "norms", "many"), ("small", "mid")


def measure(launches: int, seconds: float) -> list[Ceiling]:
    rows = {
        f"added:{name}": Ceiling(f"added to a step, beyond one copy: {_MODELS[name]}", "µs", [], 100)
        for name in _ADDED_TO
    } | {
        f"lost:{name}": Ceiling(f"a lost step, beyond its own time: {_MODELS[name]}", "ms", [], 20)
        for name in _LOST_IN
    }
    for figure, row in rows.items():
        runs = [launch("instep", 2, [figure], seconds, "job_ranks.py") for _ in range(launches)]
        row.ours = [run[figure] * {"µs": 1e6, "ms": 1e3}[row.unit] for run in runs]
        if figure.startswith("added"):
            copy = min(run[figure.replace("added", "copy")] for run in runs)
            row.what += f" (the copy of buffers and random state takes {copy * 1e6:.0f} µs)"
    return list(rows.values())
