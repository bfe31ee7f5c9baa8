"""Calls the checks for quiet faults around each update. None of them can fail the program."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep.rank import _torch

# Each is given the optimizer.
before: list[Callable[[Any], None]] = []
after: list[Callable[[Any], None]] = []

# Under torch.compile the checks would be traced, and change the program's graphs.
dynamo_is_on = _torch.dynamo_probe(torch)


def install() -> None:
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


def _before_update(optimizer: Any, _args: object, _kwargs: object) -> None:
    if not is_compiling() and before and not dynamo_is_on():
        _call(before, optimizer)


def _after_update(optimizer: Any, _args: object, _kwargs: object) -> None:
    if not is_compiling() and after and not dynamo_is_on():
        _call(after, optimizer)


def _call(checks: list[Callable[[Any], None]], optimizer: Any) -> None:
    for check in tuple(checks):
        try:
            check(optimizer)
        except Exception:  # as for an optimizer that cannot be hashed
            before.clear()
            after.clear()
            return
