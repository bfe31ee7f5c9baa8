"""Shows the supervisor an unedited script's waits for torch's DataLoader."""

from types import ModuleType

from instep._core import waits_for_data
from instep.rank import _torch


def time_loaders(loaders: ModuleType) -> None:
    for owner, name in _torch.loader_waits(loaders):
        setattr(owner, name, waits_for_data(getattr(owner, name)))
