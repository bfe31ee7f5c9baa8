"""Pickles the small values that a rank notes in every step."""

import copyreg
import ctypes
import io
import pickle
import threading
from typing import Any

import torch

from instep.resuming import _buffers, _placement


class Pickler(threading.local):
    """A donor may come while the main thread waits for the device in the middle of a value."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._pickler = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        self._pickler.dispatch_table = copyreg.dispatch_table | dict.fromkeys(
            (torch.Tensor, torch.nn.Parameter), _reduce_tensor
        )

    def dumps(self, value: object) -> bytes:
        file, pickler = self._file, self._pickler
        file.seek(0)
        file.truncate()
        pickler.clear_memo()
        pickler.dump(value)
        return file.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Far quicker than torch's own way, for the few numbers that small state has."""
    if _placement.is_of_device(tensor):
        return _placement.as_copy_from_device, (tensor.detach().cpu(),)
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    flat = _buffers.as_bytes(tensor)
    data = ctypes.string_at(flat.data_ptr(), flat.numel())
    return _rebuild_tensor, (data, tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
