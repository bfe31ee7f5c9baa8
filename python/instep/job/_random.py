"""The global random state of Python, NumPy and torch, on this rank's device too."""

import random
import sys
from typing import Any, NamedTuple

import torch


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    device: torch.Tensor | None


def capture(device: torch.device) -> RandomState:
    numpy = sys.modules.get("numpy.random")
    return RandomState(
        random.getstate(),
        numpy and numpy.get_state(legacy=False),
        torch.default_generator.get_state(),
        None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device),
    )


def restore(state: RandomState, device: torch.device) -> None:
    random.setstate(state.python)
    if state.numpy is not None:
        import numpy

        numpy.random.set_state(state.numpy)
    torch.default_generator.set_state(state.cpu)
    if state.device is not None and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state.device, device)
