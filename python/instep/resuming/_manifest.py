"""The form of a checkpoint's own keys. A file with another is damaged, whatever its checksums say."""

import re
from typing import Any, NamedTuple

import torch


class _Either(NamedTuple):
    forms: tuple[Any, ...]


class _Each(NamedTuple):
    """A dict with any keys of one form."""

    key: Any
    value: Any


def _maybe(form: Any) -> _Either:
    return _Either((type(None), form))


# A list has any number of one form, a tuple one of each. A key that ends in ? is not in every version.
_LOOP = (int, int, int)
_RANDOM = {
    "python": {"version": int, "words": bytes, "gauss": _maybe(float)},
    "numpy": _maybe(dict),
    "cpu": torch.Tensor,
    "device": [int],
}
_SOURCE = dict.fromkeys(("length", "seat", "seats", "batch"), int) | {
    "counts_from": _maybe(int),
    "order": _maybe((int, int, int)),
}
_ROUND = {"seats": int, "batch": int, "taken": int, "others": _Each(int, int), "gaps": _Each(int, [int])}
_DEAL = dict.fromkeys(("skip", "first_index", "most", "over", "pending"), int) | {
    "loop": _LOOP,
    "source": _maybe(_SOURCE),
    "earlier": [_ROUND],
}
_PLACE = (_maybe(_LOOP), int, int, (int, int))
_RANK = {
    "place": _Either((_PLACE, (*_PLACE, int))),
    "at_point?": int,
    "stops": int,
    "metrics": _Each(str, (float, float)),
    "dicts": _Each(str, dict),
    "loaders": _Each(str, object),
    "loader?": _maybe(dict),
    "left_open?": [str],
    "random": _RANDOM,
    "loop_start": {
        "head": _RANDOM,
        "random": _RANDOM,
        "generators": _Each(str, torch.Tensor),
        "deal?": _maybe(_DEAL),
    },
    "buffers": _Each(str, _Each(str, torch.Tensor)),
}
_JOB = {
    "launch?": (str, int),
    **dict.fromkeys(("id", "name", "first_random", "first_of_rank_0?"), str),
    **dict.fromkeys(("generation", "point", "step", "epoch", "outer_loops"), int),
    **dict.fromkeys(("finished", "stopped", "cut_short"), int),
    "config": _maybe(dict),
    "loop": _maybe(_LOOP),
    "small": _Each(str, object),
    "settings": _Each(str, [dict]),
    "forward_sync": list,
    "loose?": [torch.Tensor],
    "on_device?": [str],
}
_LAYOUT = {"shape": [int], "dtype": torch.dtype}
_SHARDS = {
    # Neither may lead out of the checkpoint's folder.
    "suffix": re.compile(r"\.[0-9a-f]{8}\.dcp"),
    "files": _Each(re.compile(r"\.metadata|__\d+_\d+\.distcp", re.ASCII), (int, int)),
    "entries": [str],
    "tensors": _Each(str, _LAYOUT | {"mesh?": str, "placements?": [str]}),
}
_CHECKPOINT = {"state": _Each(str, object), "job": _JOB, "ranks": [_RANK], "shards?": _SHARDS}


def require_form(checkpoint: dict[str, Any]) -> None:
    """Raises a `ValueError` that names the key."""
    if (place := _fault_in(checkpoint, _CHECKPOINT)) is not None:
        raise ValueError(f"its {place.lstrip('.')} is missing or is not what instep writes")
    if not checkpoint["ranks"]:
        raise ValueError("it has no ranks")
    for key, layout in checkpoint["shards"]["tensors"].items() if "shards" in checkpoint else ():
        if ("mesh" in layout) != ("placements" in layout):
            raise ValueError(f"its {key} has only one of a mesh and placements")
    named = [*checkpoint["job"]["small"], *checkpoint["job"]["settings"]]
    named += checkpoint["shards"]["entries"] if "shards" in checkpoint else ()
    named += (
        name for own in checkpoint["ranks"] for kind in ("dicts", "loaders", "buffers") for name in own[kind]
    )
    if absent := set(named) - checkpoint["state"].keys():
        raise ValueError(f"its state lacks {min(absent)}")


def _fault_in(value: Any, form: Any) -> str | None:
    """The way to the first part that has another form."""
    if isinstance(form, type):
        return None if isinstance(value, form) else ""
    if isinstance(form, re.Pattern):
        return None if isinstance(value, str) and form.fullmatch(value) else ""
    if isinstance(form, _Either):
        faults = [_fault_in(value, it) for it in form.forms]
        return None if None in faults else faults[-1]
    if not isinstance(value, dict if isinstance(form, _Each) else type(form)):
        return ""
    parts: list[tuple[Any, Any, Any]]
    if isinstance(form, _Each):
        parts = [part for key, it in value.items() for part in ((key, key, form.key), (key, it, form.value))]
    elif isinstance(form, dict):
        wanted = {key.rstrip("?"): it for key, it in form.items() if key[-1] != "?" or key[:-1] in value}
        if absent := wanted.keys() - value.keys():
            return f".{min(absent)}"
        parts = [(key, value[key], it) for key, it in wanted.items()]
    elif isinstance(form, list) or len(value) == len(form):
        parts = [(index, it, form[index % len(form)]) for index, it in enumerate(value)]
    else:
        return ""
    for key, part, its_form in parts:
        if (fault := _fault_in(part, its_form)) is not None:
            return f".{key}{fault}"
    return None
