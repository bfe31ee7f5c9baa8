"""Converts the text of flags. Each ValueError completes the sentence "VALUE ..."."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from signal import Signals
from typing import NoReturn, TypeVar

Text = TypeVar("Text", bound=str)

_MOST_SECONDS = 1e9  # still fits in 64 bits of nanoseconds
_LARGEST_COUNT = 2**31 - 1


def switch(text: str) -> bool:
    if text.isdecimal():
        return int(text) != 0
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("is neither on nor off; use 1 or 0")
    return text.lower() in ("true", "yes", "on")


def whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError("is not a whole number of 0 or more")
    return int(text)


def count(text: str) -> int:
    return min(whole_number(text), _LARGEST_COUNT)


def seconds(text: str) -> float:
    try:
        if 0 <= (value := float(text)) <= _MOST_SECONDS:
            return value
    except ValueError:
        pass
    raise ValueError(f"is not a number of seconds from 0 to {_MOST_SECONDS:.0f}")


def path(text: str) -> Path:
    if not text:
        raise ValueError("is empty; name a directory")
    # The shell leaves the ~ in --flag=~/x alone.
    return Path(os.path.expanduser(text)).absolute()


def one_of(*choices: Text) -> Callable[[str], Text]:
    def choose(text: str) -> Text:
        if text not in choices:
            raise ValueError(f"is not supported; use {' or '.join(choices)}")
        return choices[choices.index(text)]

    return choose


def unsupported(advice: str) -> Callable[[str], None]:
    def refuse(_: str) -> NoReturn:
        raise ValueError(f"is not supported; {advice}")

    return refuse


def signals(text: str) -> list[Signals]:
    chosen = []
    for name in re.split(r"\s*,\s*", text.strip()):
        if name not in Signals.__members__:
            raise ValueError(f"is not a list of signals like SIGTERM,SIGUSR1: {name!r} is unknown")
        if Signals[name] in (Signals.SIGKILL, Signals.SIGSTOP, Signals.SIGCHLD):
            raise ValueError(f"has {name}, which cannot be passed on; leave it out")
        chosen.append(Signals[name])
    return chosen
