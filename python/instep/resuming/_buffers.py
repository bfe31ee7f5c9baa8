"""A rank's own buffers, as runs of bytes that can be copied to its shelf in every step."""

import pickle
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from instep._core import ByteRuns, TensorSlots
from instep.job import _fillers, _torch
from instep.job._copies import has_view_of_bytes, is_run_of_bytes, put_back
from instep.job._state import SMALL_BYTES, State
from instep.resuming._entries import plain_key


class Buffers:
    """Each is named by its entry of `state`, and its key in that."""

    def __init__(self, state: State) -> None:
        self._device = state.device
        self._slots: dict[tuple[str, str], tuple[dict[str, Any], str]] = {}
        trained = _fillers.holders_of_trained_buffers(state)
        self._untrained = set()
        for entry, root in state.entries.items():
            for path, module in root.named_modules() if isinstance(root, torch.nn.Module) else ():
                holder = _torch.own_buffers(module)
                for name, buffer in holder.items():
                    if buffer is None or (_is_dense(buffer) and not _is_constant(module, name, buffer)):
                        key = entry, plain_key(root, f"{path}.{name}".lstrip("."))
                        self._slots[key] = holder, name
                        if id(holder) not in trained:
                            self._untrained.add(key)
        self._describe()

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self._present)

    def gather(self) -> ByteRuns:
        """The bytes that `layout` describes. They hold until the program runs again."""
        if not self._seen.unchanged():
            self._describe()
        if self._runs is not None:
            return self._runs
        pairs = zip(self._present, self._views, strict=True)
        flat = torch.cat(
            [as_bytes(tensor.to(self._device)) if view is None else view for tensor, view in pairs]
        )
        return ByteRuns([flat.cpu()])

    def load(self, saved: dict[str, dict[str, torch.Tensor]]) -> None:
        for (entry, key), (holder, name) in self._slots.items():
            if (values := saved.get(entry, {}).get(key)) is not None:
                if holder[name] is None:
                    holder[name] = values.to(self._device, copy=True)
                else:
                    put_back(holder[name], values)

    def _describe(self) -> None:
        found = {key: holder.get(name) for key, (holder, name) in self._slots.items()}
        present = {key: it for key, it in found.items() if it is not None and _is_dense(it)}
        self._present = list(present.values())
        self._runs = ByteRuns(self._present) if all(map(is_run_of_bytes, self._present)) else None
        self._views = [
            as_bytes(it) if it.device == self._device and has_view_of_bytes(it) else None
            for it in (self._present if self._runs is None else ())
        ]
        layout = [(key, it.dtype, it.shape, it.nbytes, key in self._untrained) for key, it in present.items()]
        self.layout = pickle.dumps(layout)
        self._seen = TensorSlots(list(self._slots.values()))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def unpack(parts: list[bytes], *, trained_only: bool) -> dict[str, dict[str, torch.Tensor]]:
    """From a layout and the bytes after it."""
    data, start = b"".join(parts[1:]), 0
    buffers: dict[str, dict[str, torch.Tensor]] = {}
    for (entry, key), dtype, shape, size, untrained in pickle.loads(parts[0]):
        if not (trained_only and untrained):
            flat = torch.frombuffer(bytearray(data[start : start + size]), dtype=dtype) if size else None
            buffers.setdefault(entry, {})[key] = (
                torch.empty(shape, dtype=dtype) if flat is None else flat.view(shape)
            )
        start += size
    return buffers


def _is_dense(buffer: torch.Tensor) -> bool:
    special = is_lazy(buffer) or buffer.is_meta or buffer.is_quantized
    return type(buffer) in (torch.Tensor, torch.nn.Buffer) and not special and buffer.layout == torch.strided


def _is_constant(module: torch.nn.Module, name: str, buffer: torch.Tensor) -> bool:
    """Such as a mask. The script makes it again, and it is too large to copy in every step."""
    return not _torch.is_persistent(module, name) and buffer.nbytes > SMALL_BYTES
