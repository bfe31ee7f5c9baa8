"""`pin_memory=True`: copies the next batch to pinned memory while the program works on this one."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader

from instep.loader import _packing, _torch


def is_wanted(loader: DataLoader[Any]) -> bool:
    if loader.pin_memory and not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but there is no accelerator, so no memory is pinned", stacklevel=5)
        return False
    return loader.pin_memory


class Pinner:
    """Its thread lasts until it is collected."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "instep-pin", _enter_thread, (device,))
        self._started: dict[int, Future[Any]] = {}

    def start(self, number: int, data: bytes, blocks: list[Any]) -> None:
        if number not in self._started:
            self._started[number] = self._thread.submit(_pinned, data, blocks)

    def unpack(self, number: int, data: bytes, blocks: list[Any]) -> Any:
        self.start(number, data, blocks)
        return self._started.pop(number).result()


def _enter_thread(device: int) -> None:
    torch.accelerator.set_device_index(device)


def _pinned(data: bytes, blocks: list[Any]) -> Any:
    batch, *rest = _packing.unpack(data, blocks)
    return _torch.pinned(batch), *rest
