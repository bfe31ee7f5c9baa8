"""Tensors placed in memory in awkward ways, with bytes around and between them that must not change."""

import math

import torch

LAYOUTS = ["contiguous", "offset", "strided", "transposed", "channels_last"]
_FILL = 0x01  # valid in every dtype, bool included


def _strides(shape, layout: str) -> list[int]:
    fastest_first = list(reversed(range(len(shape))))
    if layout == "transposed":
        fastest_first.reverse()
    elif layout == "channels_last" and len(shape) > 1:
        fastest_first.remove(1)
        fastest_first.insert(0, 1)
    strides, step = [0] * len(shape), 2 if layout == "strided" else 1
    for dimension in fastest_first:
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return strides


class Placed:
    def __init__(self, shape, dtype: torch.dtype, layout: str):
        # Three elements off alignment defeat aligned vector loads.
        margin = 67 if layout == "offset" else 64
        span = math.prod(shape) * (2 if layout == "strided" else 1)
        self._memory = torch.full(((span + 2 * margin) * dtype.itemsize,), _FILL, dtype=torch.uint8)
        self._place = (shape, _strides(shape, layout), margin)
        self.tensor = self._memory.view(dtype).as_strided(*self._place).detach()

    def surroundings_intact(self) -> bool:
        """Overwrites the tensor."""
        elements = self._memory.view(self.tensor.dtype)
        blank = torch.full((elements.element_size(),), _FILL, dtype=torch.uint8).view(elements.dtype)
        elements.as_strided(*self._place).copy_(blank[0])
        memory = self._memory.numpy()
        return memory.min() == memory.max() == _FILL
