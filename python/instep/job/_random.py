"""The global random state of Python, NumPy and torch, on this rank's device too.

A step needs it three times, and asking takes up to tens of microseconds. So each generator's memory is
compared with what it was, and it is asked only when that has changed.
"""

import array
import contextlib
import ctypes
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from instep._core import cpu_generator_memory


def _fields_of(instance: object, kind: type) -> Any:
    """The memory of an instance of a type that is written in C, without its reference count."""
    start = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - start)).from_address(id(instance) + start)


_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_MEMORY = _fields_of(_PYTHON, random.Random.__mro__[1])
_Mersenne = ctypes.c_char * (625 * 4)
_CPU = torch.device("cpu")


class _Known:
    """What a generator's memory was, and its state then."""

    generator: Any = None
    memory: Any = None
    seen: object = None
    state = b""


_python, _numpy, _cpu = _Known(), _Known(), _Known()


class RandomState(NamedTuple):
    """A part is empty if its generator is not in use."""

    python: bytes
    numpy: bytes
    cpu: bytes
    device: bytes


_last = RandomState(b"", b"", b"", b"")


def capture(device: torch.device) -> RandomState:
    global _last
    on_device = b"" if device == _CPU else bytes_of(torch.get_device_module(device).get_rng_state(device))
    if (state := (_of_python(), _of_numpy(), _of_torch(), on_device)) != (last := _last):
        _last = last = RandomState(*state)
    return last


def restore(state: RandomState, device: torch.device) -> None:
    random.setstate(pickle.loads(state.python))
    if state.numpy:
        import numpy

        numpy.random.set_state(pickle.loads(state.numpy))
    torch.default_generator.set_state(tensor_of(state.cpu))
    if state.device and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(tensor_of(state.device), device)


@contextlib.contextmanager
def put_back(device: torch.device) -> Iterator[None]:
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)


def bytes_of(state: torch.Tensor) -> bytes:
    return (ctypes.c_char * state.numel()).from_address(state.data_ptr()).raw


def tensor_of(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def as_plain(state: RandomState) -> dict[str, Any]:
    """For a checkpoint, which holds no pickles."""
    version, words, gauss = pickle.loads(state.python)
    python = {"version": version, "words": array.array("I", words).tobytes(), "gauss": gauss}
    numpy = _without_arrays(pickle.loads(state.numpy)) if state.numpy else None
    return {"python": python, "numpy": numpy, "cpu": tensor_of(state.cpu), "device": list(state.device)}


def from_plain(plain: dict[str, Any]) -> RandomState:
    python, numpy = plain["python"], plain["numpy"]
    words = tuple(array.array("I", python["words"]))
    return RandomState(
        pickle.dumps((python["version"], words, python["gauss"])),
        b"" if numpy is None else pickle.dumps(numpy),
        bytes_of(plain["cpu"].contiguous()),
        bytes(plain["device"]),
    )


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _of_torch() -> bytes:
    if (seen := cpu_generator_memory()) is None or seen != _cpu.seen:
        _cpu.seen, _cpu.state = seen, bytes_of(torch.default_generator.get_state())
    return _cpu.state


def _of_python() -> bytes:
    seen = _PYTHON_MEMORY.raw, _PYTHON.gauss_next
    if seen != _python.seen:
        _python.seen, _python.state = seen, pickle.dumps(random.getstate())
    return _python.state


def _of_numpy() -> bytes:
    if (numpy := sys.modules.get("numpy.random")) is None:
        return b""
    if (generator := numpy.get_bit_generator()) is not _numpy.generator:
        usual = type(generator) is numpy.MT19937
        # The second holds a spare normal number, which is drawn with no change to the first.
        _numpy.memory = usual and (
            _Mersenne.from_address(generator.ctypes.state_address),
            _fields_of(numpy.get_state.__self__, numpy.RandomState),
        )
        _numpy.generator = generator
    seen = (_numpy.memory[0].raw, _numpy.memory[1].raw) if _numpy.memory else None
    if seen is None or seen != _numpy.seen:
        _numpy.seen, _numpy.state = seen, pickle.dumps(numpy.get_state(legacy=False))
    return _numpy.state
