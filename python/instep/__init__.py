"""PyTorch distributed training that never hangs without saying why."""

TYPE_CHECKING = False  # typing is slow to import, and every process of a run imports this package
if TYPE_CHECKING:
    from instep.job._job import Job
    from instep.loader._loader import DataLoader
    from instep.loader._sampler import Sampler
    from instep.spawning._call import JobFailed, spawn

__version__ = "0.1.0"
__all__ = ["DataLoader", "Job", "JobFailed", "Sampler", "spawn"]

# Each public name's module. It is imported at first use, since some of them import torch.
_HOMES = {
    "DataLoader": "instep.loader._loader",
    "Job": "instep.job._job",
    "JobFailed": "instep.spawning._call",
    "Sampler": "instep.loader._sampler",
    "spawn": "instep.spawning._call",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES} - {"TYPE_CHECKING"})
