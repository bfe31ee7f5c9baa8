"""Leads an `instep.DataLoader` through a Job's loop, by the loader's own state."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

from instep.job._team import tell
from instep.loader._sampler import Sampler
from instep.resuming._place import keeper_of_place

if TYPE_CHECKING:
    from instep.loader._loader import DataLoader


def is_bar(iterable: object) -> bool:
    return any(kind.__name__ == "tqdm" for kind in type(iterable).__mro__)


def is_ours(loader: object) -> "TypeGuard[DataLoader[Any]]":
    # No such loader exists unless the program has imported its module.
    module = sys.modules.get("instep.loader._loader")
    return module is not None and getattr(type(loader), "__iter__", None) is module.DataLoader.__iter__


def has_datasets(saved: Any) -> bool:
    """Whether a loader's state holds those of its dataset's copies."""
    marks = saved["pass"]["datasets"].values() if saved and saved.get("pass") else ()
    return any("dataset" in mark or "iterator" in mark for mark in marks)


def loader_in(iterable: Any, in_state: list[Any]) -> "DataLoader[Any] | None":
    """The loader whose batches these are, one for one, unless a part of it in `state` knows the place."""
    loader = iterable.iterable if is_bar(iterable) else iterable
    if not is_ours(loader):
        return None
    # The loader's state has its Sampler's, and also counts the batches that it has left out.
    others = [it for it in in_state if it is not loader and not isinstance(it, Sampler)]
    return loader if keeper_of_place(iterable, others) is None else None


def end_loaded_pass(loader: "DataLoader[Any]") -> None:
    """After a `break` the next loop begins a new pass, and so it must after a restart."""
    if loader._loaded and loader._loaded["pass"]:
        loader._loaded["pass"]["finished"] = True


def resume(loader: "DataLoader[Any]", saved: dict[str, Any], kept: range) -> list[Any] | None:
    """Returns the batches of `kept` where they can be made again. None if the state does not fit."""
    begun = saved["pass"]
    try:
        loader.load_state_dict(saved)
    except ValueError as error:
        tell("warning", f"warning: {error}, so the rest of this epoch may repeat or miss samples")
        return None
    if not kept or begun["datasets"]:
        return []
    order = begun["order"] | {"drawn": kept.stop, "ended": False, "last": None, "open": dict.fromkeys(kept)}
    earlier = saved | {"pass": begun | {"order": order, "turn": kept.start, "finished": False}}
    batches: Iterator[Any] = loader._resume(earlier, only_open=True)
    made = list(batches)
    loader.load_state_dict(saved)  # the sampler has been back at the start of its pass
    return made
