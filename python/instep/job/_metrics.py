"""Weighted means of the values that committed steps have recorded."""

import numbers
from typing import Any

import torch

# A value that is on a device stays there until it is asked for, so that no step waits for it.
Number = float | torch.Tensor
Records = list[tuple[Number, dict[str, Number]]]


def as_number(name: str, value: Any) -> Number:
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return (
            float(value.item()) if value.is_cpu else value.detach().reshape(()).to(torch.float64, copy=True)
        )
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    kind = (
        f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
    )
    raise TypeError(f"step.record: {name} must be a real number or a tensor with one, not {kind}")


class Metrics:
    def __init__(self) -> None:
        self.totals: dict[str, tuple[Number, Number]] = {}  # of weighted values, and of weights
        self.changes = 0

    def add(self, records: Records) -> None:
        for weight, values in records:
            self.changes += 1
            for name, value in values.items():
                total, weights = self.totals.get(name, (0.0, 0.0))
                self.totals[name] = total + value * weight, weights + weight

    def take(self) -> dict[str, tuple[float, float]]:
        totals, self.totals = self.totals, {}
        self.changes += 1
        return {name: (float(total), float(weights)) for name, (total, weights) in totals.items()}


def means_of(ranks: list[dict[str, tuple[float, float]]]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for totals in ranks for name in totals):
        shares = [totals[name] for totals in ranks if name in totals]
        if weights := sum(weight for _, weight in shares):
            means[name] = sum(total for total, _ in shares) / weights
    return means
