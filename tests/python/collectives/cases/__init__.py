"""The cases. Each runs on all ranks at once; importing a module registers its cases."""

from ..registry import CASES
from . import (  # noqa: F401
    aliasing,
    asynchrony,
    barriers,
    ddp,
    fsdp,
    functional,
    groups,
    hosts,
    huge,
    memory,
    objects,
    point_to_point,
    properties,
    reductions,
    refusals,
    sparse,
    threads,
)

__all__ = ["CASES"]
