"""Calls instep's listeners at the updates of `torch.optim` optimizers. None of them can fail the program.

This runs with cold caches, where every call costs about a microsecond.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from instep.rank import _torch

Listener = Callable[[Any], None]  # is given the optimizer

listeners: tuple[Listener, ...] = ()

# Under torch.compile the listeners would be traced, and change the program's graphs.
dynamo_is_on = _torch.dynamo_probe(torch)


def install() -> None:
    register_optimizer_step_post_hook(_after_update)


def add(listener: Listener) -> None:
    """It is called after each update."""
    global listeners
    if listener not in listeners:
        listeners += (listener,)


def remove(listener: Listener) -> None:
    global listeners
    listeners = tuple(other for other in listeners if other != listener)


def add_before(optimizer: torch.optim.Optimizer, listener: Listener) -> RemovableHandle:
    return optimizer.register_step_pre_hook(_BeforeUpdate(listener))


class _BeforeUpdate:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __call__(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        if not is_dynamo_compiling() and not dynamo_is_on():
            with contextlib.suppress(Exception):
                self._listener(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some optimizers pickle their hooks. A copy gets one that does nothing, and loads without instep."""
        return getattr, (contextlib.nullcontext(), "__exit__")


def _after_update(optimizer: Any, _args: object, _kwargs: object) -> None:
    if not is_dynamo_compiling() and not dynamo_is_on():
        for listener in listeners:
            try:
                listener(optimizer)
            except Exception:
                remove(listener)
