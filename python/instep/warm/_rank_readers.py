"""Modules that read a rank's variable as they are imported, in a way that a forked rank can do again.

Each only sets `rank_zero_only.rank`. Leaving them to the ranks would leave out all of Lightning.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_RANK_BY_MODULE: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "lightning_fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "torchmetrics.utilities.prints": lambda _: int(os.environ.get("LOCAL_RANK", 0)),
}


def can_read_again(frame: FrameType) -> bool:
    """`frame` is asking `os.environ` for a variable."""
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    module = frame.f_globals
    is_known = module.get("__name__") in _RANK_BY_MODULE and "rank_zero_only" in module
    # Not for another module, which may keep the answer.
    is_own = frame.f_code.co_name == "<module>" or (frame.f_back and frame.f_back.f_globals is module)
    return bool(is_known and is_own)


def read_again() -> None:
    for name, rank_in in _RANK_BY_MODULE.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = rank_in(module)
