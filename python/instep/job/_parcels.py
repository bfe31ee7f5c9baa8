"""Turns values into bytes for the other ranks of this job, which trust each other as torch's ranks do."""

import io
import pickle
from typing import Any

import torch


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not torch.Tensor:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]


class _Unpacker(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]


def pack(value: object) -> bytes:
    """A tensor that views part of a dataset travels without the rest."""
    structure, parcel = io.BytesIO(), io.BytesIO()
    packer = _Packer(structure)
    packer.dump(value)
    pickle.dump((structure.getvalue(), [tensor.device.type for tensor in packer.tensors]), parcel)
    start = parcel.tell()
    if packer.tensors:
        tensors = io.BytesIO()
        torch.save([tensor.detach().to("cpu", copy=True) for tensor in packer.tensors], tensors)
        parcel.write(tensors.getbuffer())
    return start.to_bytes(8) + parcel.getvalue()


def unpack(parcel: bytes, device: torch.device) -> Any:
    """Tensors that were on the sender's device come to `device`, if it is of that type."""
    start = 8 + int.from_bytes(parcel[:8])
    structure, kinds = pickle.loads(parcel[8:start])
    tensors = torch.load(io.BytesIO(parcel[start:]), weights_only=True) if kinds else []
    unpacker = _Unpacker(io.BytesIO(structure))
    unpacker.tensors = [
        tensor.to(device if kind == device.type else kind)
        for tensor, kind in zip(tensors, kinds, strict=True)
    ]
    return unpacker.load()
