"""Compares two values of a Job's state."""

from typing import Any

import torch


def alike(first: Any, second: Any) -> bool:
    """As `==`, but NaN is like itself, and tensors may lie at any depth and on any device."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(alike(it, second[key]) for key, it in first.items())
    if any(isinstance(first, kind) and isinstance(second, kind) for kind in (list, tuple)):
        return len(first) == len(second) and all(map(alike, first, second))
    try:
        if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
            return first.shape == second.shape and _same_elements(first.cpu(), second.cpu())
        return bool(first == second) or repr(first) == repr(second)
    except (RuntimeError, ValueError):  # an array, or a tensor beside a number, has no one truth value
        return False


def _same_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
