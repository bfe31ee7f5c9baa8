"""Checks what a Job is given."""

import itertools
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from instep.resuming import _folder, _plain
from instep.resuming._custody import Settings

_places = itertools.count(1)


def settings_of(
    name: Any, config: Any, checkpoint_dir: Any, every: Any, keep: Any, *, counts: bool
) -> Settings:
    """`counts` says that all ranks make this Job, so that it has a place in the script's order."""
    if name is not None:
        _folder.require_name("name", name)
    if config is not None:
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict, such as vars(arguments), not {type(config).__name__}")
        config = _plain.copied_to_cpu(
            {key: os.fspath(it) if isinstance(it, os.PathLike) else it for key, it in config.items()}
        )
        _plain.require_plain(config, "config")
    if checkpoint_dir is not None and not (
        isinstance(checkpoint_dir, str | os.PathLike) and os.fspath(checkpoint_dir)
    ):
        raise TypeError(f"checkpoint_dir must be a path, not {checkpoint_dir!r}")
    if not isinstance(every, numbers.Real):
        raise TypeError(f"checkpoint_every must be a number of seconds, not {every!r}")
    if not float(every) >= 0:
        raise ValueError(f"checkpoint_every must be at least 0, not {every}")
    keep = whole_number("keep", keep, least=1)
    place = next(_places) if counts else 0
    folder = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().absolute()
    return Settings(name or str(place), config, folder, float(every), keep)


def whole_number(name: str, value: Any, *, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return min(number, 2**62)


def exception_types(skip_on: Any) -> tuple[type[Exception], ...]:
    kinds = tuple(skip_on) if isinstance(skip_on, Iterable) and not isinstance(skip_on, str) else (skip_on,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"skip_on takes subclasses of Exception, not {kind!r}")
    return kinds
