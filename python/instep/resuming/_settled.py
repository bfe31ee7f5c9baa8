"""A rank's small values as they were at its last commit, for a donor that cannot trust its device.

A host runs on past a call that never finishes, but what it queues behind that call is never written.
"""

from typing import Any, NamedTuple

import torch

from instep.resuming import _placement, _plain


class Values(NamedTuple):
    """The first three are by the entries' names."""

    small: dict[str, Any]
    settings: dict[str, Any]
    dicts: dict[str, Any]
    totals: dict[str, Any]


class Settled:
    def __init__(self, values: Values) -> None:
        """It does not wait for the device."""
        self._live_totals = values.totals  # job.metrics() makes others
        self._then = Values(*(_plain.with_tensors(it, lambda old, _: old.detach().clone()) for it in values))

    def in_place_of(self, now: Values) -> Values:
        """An entry goes back whole or not at all, so that a sum stays with its count."""
        small, settings, dicts = (
            {name: then.get(name, it) if _needs_device(it) else it for name, it in its.items()}
            for its, then in zip(now[:3], self._then, strict=False)
        )
        earlier_totals = self._then.totals if now.totals is self._live_totals else {}
        return Values(small, settings, dicts, earlier_totals if _needs_device(now.totals) else now.totals)


def _needs_device(value: Any) -> bool:
    """A copy to the host that does not block has pinned memory."""
    tensors = _placement.tensors_in(value).values()
    return any(not it.is_cpu or (it.layout == torch.strided and it.is_pinned()) for it in tensors)
