"""Shows the supervisor an unedited script's optimizer steps, and its waits for torch's DataLoader."""

import sys
from types import ModuleType

from instep._core import count_update, waits_for_data
from instep.rank import _torch

# Some programs have one for each parameter, and others make a new one for each step.
_MOST_OPTIMIZERS = 10_000


def count_updates(optimizers: ModuleType) -> None:
    torch = sys.modules["torch"]
    in_this_step: set[int] = set()

    # A step may update several optimizers, so the next begins when one of them comes again.
    def count(optimizer: object, *_: object) -> None:
        if torch.compiler.is_compiling():  # it must not break the graph of a compiled update
            return
        if not in_this_step or id(optimizer) in in_this_step or len(in_this_step) >= _MOST_OPTIMIZERS:
            in_this_step.clear()
            count_update()
        in_this_step.add(id(optimizer))

    optimizers.register_optimizer_step_post_hook(count)


def time_loaders(loaders: ModuleType) -> None:
    for owner, name in _torch.loader_waits(loaders):
        setattr(owner, name, waits_for_data(getattr(owner, name)))
