"""Takes a few elements of some parameters, the same on every rank, and makes digests of them."""

import hashlib
import itertools
import math
import operator
import weakref
from typing import NamedTuple

import torch

_TENSORS = 32  # in one sample
_ELEMENTS = 64  # of each
# Neither a shift of all elements nor an exchange of two leaves their weighted sum alone.
_WEIGHTS = [math.sin(1 + index * index) + 0.5 for index in range(_ELEMENTS)]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)

Parameters = list[tuple[bytes, weakref.ref[torch.Tensor]]]


class Sample(NamedTuple):
    updates: int
    names: list[bytes]
    lengths: list[int]
    values: torch.Tensor  # all parts, at one moment after another

    def followed_by(self, later: "Sample") -> "Sample | None":
        if self[:-1] != later[:-1] or self.values.device != later.values.device:
            return None
        return self._replace(lengths=self.lengths * 2, values=torch.cat([self.values, later.values]))

    def marks(self) -> list[tuple[float, float]]:
        values = iter(self.values.tolist())
        parts = (list(itertools.islice(values, length)) for length in self.lengths)
        return [(sum(map(operator.mul, part, _WEIGHTS)), math.hypot(*part)) for part in parts]


def sample_of(parameters: Parameters, updates: int) -> Sample | None:
    turn, rounds = digest(updates), math.ceil(len(parameters) / _TENSORS)
    chosen = ((name, _part_of(it(), turn)) for name, it in parameters[turn % rounds :: rounds])
    parts = {name: part for name, part in chosen if part is not None}
    if not parts:
        return None
    device = next(iter(parts.values())).device
    parts = {name: part for name, part in parts.items() if part.device == device}
    lengths = [part.numel() for part in parts.values()]
    return Sample(updates, list(parts), lengths, torch.cat(list(parts.values())))


def digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())


def _part_of(parameter: torch.Tensor | None, turn: int) -> torch.Tensor | None:
    """A view of elements that are spread evenly over its memory."""
    if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
        return None
    is_dense = any(parameter.is_contiguous(memory_format=it) for it in _DENSE_FORMATS)
    if not (is_dense and parameter.dtype in _DTYPES and (length := min(parameter.numel(), _ELEMENTS))):
        return None
    gap = parameter.numel() // length
    first = turn % (parameter.numel() - gap * (length - 1))
    return parameter.detach().as_strided((length,), (gap,), parameter.storage_offset() + first)
