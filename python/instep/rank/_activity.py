"""Shows the supervisor an unedited script's optimizer steps, and its waits for torch's DataLoader."""

from types import ModuleType

from instep._core import count_update, waits_for_data
from instep.rank import _torch

# Some programs have one for each parameter, and others make a new one for each step.
_MOST_OPTIMIZERS = 10_000

_in_this_step: set[int] = set()


def count_step(optimizer: object) -> None:
    """A step may update several optimizers, so the next begins when one of them comes again."""
    if not _in_this_step or id(optimizer) in _in_this_step or len(_in_this_step) >= _MOST_OPTIMIZERS:
        _in_this_step.clear()
        count_update()
    _in_this_step.add(id(optimizer))


def time_loaders(loaders: ModuleType) -> None:
    for owner, name in _torch.loader_waits(loaders):
        setattr(owner, name, waits_for_data(getattr(owner, name)))
