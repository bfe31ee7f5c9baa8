"""Refuses steps that could not be undone, at a cost that does not grow with the model.

A thorough check looks at everything. It comes in the first steps and then ever more rarely.
"""

import contextlib
from collections.abc import Iterator

import torch

from instep._core import Refused, versions_of
from instep.job import _torch
from instep.job._state import State

# How many parameters an ordinary step watches. They take turns.
_WATCHED = 128
_SQUARED = 1 << 16
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_thorough(step_count: int) -> bool:
    return step_count < 4 or step_count & (step_count - 1) == 0


class ParameterWatch:
    """Notices a change to parameters before the agreement."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._all = [] if state.sharded_by else [it for it in state.parameters if _is_plain(it)]
        self._quiet = self._all
        self._next = 0
        self._knows_quiet = False  # only a thorough check shows which parameters are

    def begin(self, thorough: bool) -> None:
        thorough = thorough or not self._knows_quiet
        self._watched = self._all if thorough else self._quiet
        if not thorough and len(self._watched) > _WATCHED:
            self._watched = self._watched[self._next : self._next + _WATCHED]
            self._next = self._next + _WATCHED if self._next + _WATCHED < len(self._quiet) else 0
        self._versions = versions_of(self._watched, _torch.version_of)
        # A change through `.data` shows only in the values.
        self._sums = list(map(_sum_of_bits, self._watched)) if thorough else None

    def check(self) -> None:
        versions = versions_of(self._watched, _torch.version_of)
        if self._sums is None and versions == self._versions:
            return
        before, now = (memoryview(it).cast("I") for it in (self._versions, versions))
        touched = [it for it, old, new in zip(self._watched, before, now, strict=True) if old != new]
        changed = touched
        if self._sums is not None:
            changed = [it for it, old in zip(self._all, self._sums, strict=True) if _sum_of_bits(it) != old]
            # Writing the same values is no change, and cuDNN's `flatten_parameters` does it in every step.
            restless = set(map(id, touched))
            self._quiet = [it for it in self._quiet if id(it) not in restless]
            self._knows_quiet = True
        if changed:
            raise Refused(
                f"parameter {self._state.name_of(changed[0])} changed before the step's update, which a lost "
                "step could not take back. Change it after optimizer.step(), or use job.step(undo=True)"
            )


def digest_of(parameters: list[torch.Tensor]) -> int:
    return hash(tuple(int(_sum_of_bits(it)) for it in parameters if _is_plain(it)))


def sample_of(state: State) -> int:
    """A digest of the first and the last parameter that each optimizer trains."""
    return digest_of([it for parameters in state.optimized for it in parameters[:1] + parameters[-1:]])


def _is_plain(parameter: torch.Tensor) -> bool:
    kind_is_plain = type(parameter) in (torch.nn.Parameter, torch.Tensor) and not parameter.is_quantized
    return (
        kind_is_plain
        and parameter.layout == torch.strided
        and not (parameter.is_inference() or parameter.is_meta)
    )


def _sum_of_bits(parameter: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
    bits = values.view(kind := _SAME_SIZE[values.element_size()])
    # Small changes can cancel in the plain sum. Squares need memory, so they cover only the start.
    return bits.sum(dtype=kind) + bits.reshape(-1)[:_SQUARED].square().sum(dtype=kind) * 2


class GradientWatch:
    """Notices a backward pass that adds to the gradients of an earlier step."""

    def __init__(self, state: State, optimizers: list[int], hooks: contextlib.ExitStack) -> None:
        self._state = state
        self._carried: dict[int, torch.Tensor] = {}
        for number in optimizers:
            for parameter in _spread(state.optimized[number]):
                hooks.enter_context(self._watching(parameter))

    def check(self, optimizer: int) -> None:
        for parameter in self._state.optimized[optimizer] if self._carried else ():
            if id(parameter) in self._carried and _has_gradient(parameter):
                raise Refused(
                    f"the gradient of parameter {self._state.name_of(parameter)} holds that of an earlier "
                    "step, which a lost step would clear. Call zero_grad() in every step; to accumulate, use "
                    "job.batches(loader, accumulate=N)"
                )

    def _watching(self, parameter: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        first = True

        def look(_: _torch.Gradients) -> None:
            nonlocal first
            if not _has_gradient(parameter):
                self._carried.pop(id(parameter), None)
            elif first:
                self._carried[id(parameter)] = parameter
            first = False

        return _torch.before_accumulation(parameter, look)


def _spread(parameters: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The first and the last that have a gradient."""
    ends = [
        next((it for it in order if it.grad is not None), None)
        for order in (parameters, reversed(parameters))
    ]
    return iter({id(it): it for it in ends if it is not None and _is_plain(it) and it.is_leaf}.values())


def _has_gradient(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None:
        return False
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())
