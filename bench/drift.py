"""What the check for drifted DDP replicas costs."""

from python_contenders import launch
from report import Ceiling

TITLE = "The check for drifted replicas, two ranks"
# By their names in drift_ranks.py.
_MODELS = {"small": "three layers of width 256, batch 32, SGD", "many": "1,000 small parameter tensors"}


def measure(launches: int, seconds: float) -> list[Ceiling]:
    def percent(name: str) -> float:
        return launch("instep", 2, [name], seconds, "drift_ranks.py")[name] * 100

    return [
        Ceiling(f"share of the time: {what}", "%", [percent(name) for _ in range(launches)], 0.5)
        for name, what in _MODELS.items()
    ]
