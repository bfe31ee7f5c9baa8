"""Copies that are put back in place, so that the program's own references to the originals stay good."""

import sys
from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from instep._core import ByteRuns, TensorSlots
from instep.job import _torch

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
# The keys in an optimizer's group whose values grow with the model.
PER_PARAMETER = frozenset({"params", "param_names"})

# A dict, and the key under which it holds a tensor or None.
Slot = tuple[dict[str, Any], str]


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def size_of(value: Any) -> int:
    """Roughly, in bytes."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, dict | list | tuple | set | deque):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return int(value.nbytes) if is_array(value) else 8


def identity_of(tensor: torch.Tensor) -> object:
    """The same for a tensor and its `detach()`."""
    if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Contents:
    """Of containers, tensors and arrays, however they are nested. Other objects are left as they are."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def save_group(self, group: dict[str, Any]) -> None:
        """An optimizer's. Of its long lists it keeps only the reference."""
        self._saved[id(group)] = group, dict(group)
        for key, item in group.items():
            if type(item) not in ATOMS and key not in PER_PARAMETER:
                self.save(item)

    def save(self, value: Any) -> None:
        if id(value) in self._saved:
            return
        items: Collection[Any] = ()
        if isinstance(value, dict):
            self._saved[id(value)] = value, dict(value)
            items = value.values()
        elif isinstance(value, list | set | deque):
            items = list(value)
            self._saved[id(value)] = value, items
        elif isinstance(value, tuple):
            items = value
        elif isinstance(value, torch.Tensor):
            self._saved[id(value)] = value, value.detach().clone()
        elif is_array(value) and value.flags.writeable:
            self._saved[id(value)] = value, value.copy()
        for item in items:
            if type(item) not in ATOMS:
                self.save(item)

    def copies_by_identity(self) -> dict[object, torch.Tensor]:
        return {identity_of(it): copy for it, copy in self._saved.values() if isinstance(it, torch.Tensor)}

    def restore(self) -> None:
        for value, saved in self._saved.values():
            if isinstance(value, torch.Tensor):
                put_back(value, saved)
            elif is_array(value):
                value[...] = saved
            else:
                value.clear()
                if isinstance(value, dict):
                    for key, item in saved.items():  # a Counter's `update` would add
                        value[key] = item
                elif isinstance(value, set):
                    value.update(saved)
                else:
                    value.extend(saved)


def has_view_of_bytes(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_run_of_bytes(tensor: torch.Tensor) -> bool:
    """Whether a copy of its memory is a copy of its values."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested) and has_view_of_bytes(tensor)


class Tensors:
    """Copies the tensors in some slots again and again, into the same memory."""

    _seen: TensorSlots | None = None
    _runs: tuple[ByteRuns, ByteRuns] | None = None

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self._found: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self.copies: list[torch.Tensor] = []

    def save(self) -> None:
        if self._seen is None or not self._seen.unchanged():
            self._copy_anew()
        elif self._runs:
            self._runs[0].copy_from(self._runs[1])
        else:
            try:
                with torch.no_grad():
                    _torch.copy_all(self.copies, self._tensors)
            except RuntimeError:  # a sparse one has grown
                self._copy_anew()

    def _copy_anew(self) -> None:
        found = [holder.get(name) for holder, name in self.slots]
        tensors = [tensor for tensor in found if tensor is not None]
        self.copies = [tensor.detach().clone() for tensor in tensors]
        self._found, self._tensors = found, tensors
        self._runs = (
            (ByteRuns(self.copies), ByteRuns(tensors)) if all(map(is_run_of_bytes, tensors)) else None
        )
        self._seen = TensorSlots(self.slots)

    def restore(self, only: Collection[int] | None = None) -> None:
        """`only` has the ids of the dicts to restore."""
        copies = iter(self.copies)
        for (holder, name), tensor in zip(self.slots, self._found, strict=True):
            copy = None if tensor is None else next(copies)
            if only is None or id(holder) in only:
                holder[name] = tensor
                if copy is not None:
                    put_back(tensor, copy)


def put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != values.shape:
            tensor.data = values.to(tensor.device, copy=True)
        elif 0 not in (tensor.stride() if tensor.layout == torch.strided else ()):
            tensor.data.copy_(values)
        else:  # an expanded tensor has one element for many places
            first = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[first].copy_(values[first])
