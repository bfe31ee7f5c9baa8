"""Calls the checks for quiet faults before each update. None of them can fail the program.

This runs with cold caches, where every call costs about a microsecond.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from instep.rank import _torch

# Each is given the optimizer, and whether its passes are still to come, in a closure.
Check = Callable[[Any, bool], None]

checks: tuple[Check, ...] = ()

# Under torch.compile the checks would be traced, and change the program's graphs.
dynamo_is_on = _torch.dynamo_probe(torch)


def install() -> None:
    register_optimizer_step_pre_hook(_before_update)


def add(check: Check) -> None:
    global checks
    if check not in checks:
        checks += (check,)


def remove(check: Check) -> None:
    global checks
    checks = tuple(other for other in checks if other != check)


def _before_update(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling() and checks and not dynamo_is_on():
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        for check in checks:
            try:
                check(optimizer, closure is not None)
            except Exception:
                remove(check)
