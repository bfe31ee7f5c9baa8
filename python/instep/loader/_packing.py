"""Carries a batch through the ring: its structure as a pickle, and its tensors and arrays as blocks."""

import copyreg
import io
import pickle
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from instep._core import Worker, memory_at
from instep.loader import _torch

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


class Packer(pickle.Pickler):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        # What is registered for multiprocessing's queues, except torch's way through /dev/shm.
        self.dispatch_table = {
            kind: reducer
            for kind, reducer in ForkingPickler(self._file).dispatch_table.items()
            if getattr(reducer, "__module__", "") != "torch.multiprocessing.reductions"
        }
        super().__init__(self._file, protocol=5, buffer_callback=self._buffers.append)

    def send(self, value: object) -> None:
        try:
            self.dump(value)
            self._worker.send(self._file.getvalue(), self._buffers)
        finally:
            self.clear_memo()
            self._buffers.clear()
            self._file.seek(0)
            self._file.truncate()

    def stack(self, batch: Sequence[torch.Tensor], *, collate_fn_map: object = None) -> Any:
        """`default_collate`'s step for tensors, which here writes straight into the ring."""
        first = batch[0]
        if not _torch.is_usual(first) or not (size := first.nbytes * len(batch)):
            refused = first.is_nested or first.layout is not torch.strided
            return _torch.stock_stack(batch) if refused else torch.stack(list(batch))
        out = _tensor_in(self._worker.allocate(size), first.dtype, (len(batch), *first.shape))
        return torch.stack(batch, out=out)  # type: ignore[arg-type]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and _torch.is_usual(value) and value.nbytes:
            if value.is_contiguous():
                return _tensor_in, (_buffer_of(value), value.dtype, tuple(value.shape))
            dense = value.clone()
            return _strided_in, (_buffer_of(dense), dense.dtype, tuple(dense.shape), dense.stride())
        if kind in _STORAGES:
            storage, dtype = _torch.untyped(value)
            if storage.device.type == "cpu" and storage.nbytes():
                memory = memory_at(storage.data_ptr(), storage.nbytes(), storage)
                return _storage_in, (pickle.PickleBuffer(memory), dtype)
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.flags.writeable:
            return value.copy(order="K").__reduce_ex__(5)  # torch's loader gives one that can be written
        return NotImplemented


class TaskPacker(pickle.Pickler):
    """An index may be an element of a tensor, whose own pickle would hold all of that tensor."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_index}
        super().__init__(self._file)

    def pack(self, task: object) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        try:
            self.dump(task)
        finally:
            self.clear_memo()
        return self._file.getvalue()


def _reduce_index(index: torch.Tensor) -> Any:
    if _torch.is_usual(index) and index.numel():
        return _index_from, (index.tolist(), index.dtype)
    return index.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _index_from(values: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def unpack(data: bytes, blocks: list[Any]) -> Any:
    return pickle.loads(data, buffers=blocks)


def _buffer_of(tensor: torch.Tensor) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(memory_at(tensor.data_ptr(), tensor.nbytes, tensor))


def _tensor_in(block: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # Not `view`, since a view cannot do all that a tensor can.
    return torch.frombuffer(block, dtype=dtype).resize_(shape)


def _strided_in(block: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.frombuffer(block, dtype=dtype).as_strided_(shape, strides)


def _storage_in(block: Any, dtype: torch.dtype | None) -> Any:
    return _torch.typed(torch.frombuffer(block, dtype=torch.uint8).untyped_storage(), dtype)
