"""The script for the cost of the check for drifted replicas. Arguments: RESULTS.json SECONDS FIGURE."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from instep._core import count_update
from instep.rank import _updates

# Layers and their width.
MODELS = {"small": (3, 256), "many": (500, 8)}


def share_of_time(seconds: float, layers: int, width: int) -> float:
    """The machine's speed drifts by far more than the check costs, so the time in its hooks is added up.

    That includes the timer's own cost, and the first updates, at which the check looks most often.
    """
    spent, looks = 0.0, 0

    def timed(hook: Callable[..., None]) -> Callable[..., None]:
        def call(optimizer: object, args: object, kwargs: object) -> None:
            nonlocal spent
            began = time.perf_counter()
            hook(optimizer, args, kwargs)
            spent += time.perf_counter() - began

        return call

    _updates.remove(count_update)  # it shares the hook, and is no part of the check
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    (key,) = (key for key, hook in hooks.items() if hook.__module__ == _updates.__name__)
    hooks[key] = timed(hooks[key])

    def add_timed_look(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
        nonlocal looks
        looks += 1
        return add_look(optimizer, timed(hook))

    add_look, Optimizer.register_step_pre_hook = Optimizer.register_step_pre_hook, add_timed_look

    module = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    model = torch.nn.parallel.DistributedDataParallel(module)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, width)
    began, over = time.perf_counter(), torch.zeros(1)
    while not over.item():
        for _ in range(20):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        dist.all_reduce(over.fill_(time.perf_counter() - began > seconds))
    if looks < 2:
        raise RuntimeError("the check has given up, so its cost would mean nothing")
    return spent / (time.perf_counter() - began)


def main(results: str, seconds: str, figure: str) -> None:
    dist.init_process_group("gloo")
    share = share_of_time(30 * float(seconds), *MODELS[figure])
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps({figure: share}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
