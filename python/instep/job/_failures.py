"""Which exceptions cost only their batch, how they read in the log, and what they keep alive."""

import dataclasses
import gc
import inspect
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from instep._core import ECHO_PREFIX, Refused
from instep.job import _torch

_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(CUDA|HIP)( error:)? out of memory|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
)
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_CAUSE_WIDTH = 240
_LONGEST_CONTAINER = 1000


class Lost(BaseException):
    """Leaves the block of a lost step. It is no `Exception`, so that the program's handlers let it pass."""


def is_skippable(error: BaseException, skip_on: tuple[type[BaseException], ...]) -> bool:
    if isinstance(error, Refused | dist.DistError) or not isinstance(error, Exception):
        return False
    if isinstance(error, RuntimeError) and f"{ECHO_PREFIX}the step is lost" in str(error):
        return False  # an echo that a future's callback has wrapped
    return isinstance(error, skip_on) or any(map(_is_out_of_memory, _chain(error, explicit=True)))


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def _chain(error: BaseException | None, *, explicit: bool) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if explicit else error.__context__)


def describe(error: BaseException) -> str:
    """Its type, the start of its message, and the user's line."""
    text = shortened(re.sub(r"\[enforce fail at .*?\] .*?\. ", "", summary_of(error)))
    lines = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_LIBRARIES)
    ]
    return f"{text} ({lines[-1]})" if lines else text


def summary_of(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    return type(error).__name__ + (f": {message}" if message else "")


def shortened(text: str) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= _CAUSE_WIDTH else line[: _CAUSE_WIDTH - 3] + "..."


def release_tensors(
    error: BaseException, frame: FrameType | None, modules: list[torch.nn.Module], first_node: int
) -> None:
    """Frees the activations of a step whose autograd nodes are numbered from `first_node`.

    The frames that the exception has left hold some. The others hang on graphs that the program still refers
    to, as `loss` does until the next forward pass has already needed the room.
    """
    frames = [] if frame is None else [frame]
    for link in _chain(error, explicit=False):
        traceback.clear_frames(link.__traceback__)
    # Those that are still running, such as the one around a context manager that wraps the step.
    frames += [running for running, _ in traceback.walk_tb(error.__traceback__)]
    for running in set(frames):
        variables = running.f_locals
        holders = [
            name for name, value in list(variables.items()) if _cut_graphs([value], first_node, depth=3)
        ]
        # Before Python 3.13 a function's `f_locals` is a copy, which would keep them until it returns.
        if running.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
            for name in holders:
                del variables[name]
    for module in modules:
        _cut_graphs(
            [value for name, value in vars(module).items() if name not in _MODULE], first_node, depth=2
        )
    gc.collect(1)


_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers"}


def _cut_graphs(values: Iterable[Any], first_node: int, depth: int) -> bool:
    """Returns whether the values hold a tensor."""
    found = False
    for value in values:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            _torch.cut_from_graph(value, first_node)
            found = True
        elif depth and issubclass(kind, dict | list | tuple) and len(value) <= _LONGEST_CONTAINER:
            items = list(dict.values(value) if isinstance(value, dict) else value)
            found |= _cut_graphs(items, first_node, depth - 1)
        elif depth and dataclasses.is_dataclass(kind):
            found |= _cut_graphs(list(getattr(value, "__dict__", {}).values()), first_node, depth - 1)
    return found
