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


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    """By their places, such as `['queue'][0]`."""
    tensors: dict[str, torch.Tensor] = {}
    _plain.with_tensors(value, lambda tensor, place: tensors.setdefault(place, tensor))
    return tensors


def places_on_device(value: Any) -> list[str]:
    return [place for place, tensor in tensors_in(value).items() if is_of_device(tensor)]


def placed(value: Any, places: Collection[str], device: torch.device) -> Any:
    if not places or device.type == "cpu":
        return value
    wanted = set(places)
    return _plain.with_tensors(value, lambda tensor, place: tensor.to(device) if place in wanted else tensor)
