"""Keeps a checkpoint to the values that `torch.load(weights_only=True)` accepts."""

import copy
import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from instep._core import Refused
from instep.job._copies import ATOMS, identity_of
from instep.job._team import tell

_DICTS = (dict, OrderedDict, Counter)


def require_plain(value: Any, place: str, *, numpy_scalars: bool = False) -> None:
    def refuse(leaf: object, at: str) -> None:
        if numpy_scalars and type(leaf).__module__ == "numpy" and getattr(leaf, "shape", None) == ():
            return
        raise Refused(
            f"{at} is of type {type(leaf).__module__}.{type(leaf).__qualname__}, which a checkpoint "
            "cannot hold, since torch.load(weights_only=True) would refuse it. Use Python numbers, lists, "
            "dicts or tensors"
        )

    _mapped(value, place, lambda tensor, _: tensor, refuse)


def made_plain(value: Any, place: str) -> Any:
    """For when refusing would lose the whole state."""

    def mend(leaf: Any, at: str) -> Any:
        if type(leaf).__module__ == "numpy":
            return leaf.tolist()
        tell(
            "warning",
            f"warning: {at} is saved as None, since a checkpoint cannot hold a {type(leaf).__name__}",
        )
        return None

    return _mapped(value, place, lambda tensor, _: tensor, mend)


def copied_to_cpu(value: Any) -> Any:
    """Tied weights stay one tensor."""
    copies: dict[object, torch.Tensor] = {}

    def copy_of(tensor: torch.Tensor, _place: str) -> torch.Tensor:
        if (key := identity_of(tensor)) not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        return copies[key]

    return _mapped(value, "", copy_of, None)


def with_copies(value: Any, copies: dict[object, torch.Tensor]) -> Any:
    return _mapped(value, "", lambda tensor, _: copies.get(identity_of(tensor), tensor), None)


def with_tensors(value: Any, replace: Callable[[torch.Tensor, str], Any]) -> Any:
    """`replace` also gets the tensor's place in the value. Other objects stay as they are."""
    return _mapped(value, "", replace, _keep)


def _keep(value: Any, _place: str) -> Any:
    return value


def _mapped(
    value: Any,
    place: str,
    on_tensor: Callable[[torch.Tensor, str], Any],
    on_other: Callable[[Any, str], Any] | None,
) -> Any:
    """With no `on_other`, the value is known to be plain."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return on_tensor(value, place)
    if kind in _DICTS:
        mapping = copy.copy(value)
        mapping.clear()
        for key, item in value.items():
            if type(key) not in ATOMS:
                key = _mapped(key, f"a key of {place}", on_tensor, on_other)
            mapping[key] = (
                item if type(item) in ATOMS else _mapped(item, f"{place}[{key!r}]", on_tensor, on_other)
            )
        return mapping
    if kind in (list, tuple, set):
        return kind(
            item if type(item) in ATOMS else _mapped(item, f"{place}[{index}]", on_tensor, on_other)
            for index, item in enumerate(value)
        )
    if on_other is None:
        return copy.deepcopy(value)
    return value if on_other is _keep or _loads(value) else on_other(value, place)


def _loads(value: object) -> bool:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except (pickle.PickleError, RuntimeError, TypeError, AttributeError):
        return False
    return True
