"""Tells which tensors of a state are on the device, and puts them there again from a checkpoint."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from instep.resuming import _plain

_copies = WeakIdKeyDictionary()


def as_copy_from_device(tensor: torch.Tensor) -> torch.Tensor:
    _copies[tensor] = True
    return tensor


def is_of_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or tensor in _copies


def places_on_device(value: Any) -> list[str]:
    """Such as `['queue'][0]`."""
    tensors: list[tuple[torch.Tensor, str]] = []
    _plain.with_tensors(value, lambda *found: tensors.append(found))
    return [place for tensor, place in tensors if is_of_device(tensor)]


def placed(value: Any, places: Collection[str], device: torch.device) -> Any:
    if not places or device.type == "cpu":
        return value
    wanted = set(places)
    return _plain.with_tensors(value, lambda tensor, place: tensor.to(device) if place in wanted else tensor)


def settled(now: Any, earlier: Any) -> Any:
    """`now`, with the `earlier` value wherever it has a tensor on the device.

    A tensor that the host has made behind a call that never finishes was never written.
    """
    if not places_on_device(now):
        return now
    if not (isinstance(now, dict) and isinstance(earlier, dict)):
        return earlier
    kept = (key for key, it in now.items() if key in earlier or not places_on_device(it))
    return {key: settled(now[key], earlier.get(key)) for key in kept}
