"""Reads flags from the command line and the environment.

argparse does not fit: it takes a `--` out of the script's arguments, and cannot say which variable
a bad value came from.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from instep.launch._messages import UsageError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Flag(Generic[T]):
    name: str
    value_name: str | None  # None for a switch
    convert: Callable[[str], T]  # its ValueError completes the sentence "VALUE ..."
    default: T
    help: str
    short: str | None = None
    last_variable: str | None = None  # read after INSTEP_* and PET_*

    def spellings(self) -> set[str]:
        return {f"--{self.name}", f"--{self.name.replace('-', '_')}", *filter(None, [self.short])}

    def variable(self, prefix: str) -> str:
        return prefix + self.name.replace("-", "_").upper()


@dataclass(frozen=True)
class Syntax:
    command: str
    operands: str
    description: str
    flags: Sequence[Flag[Any]] = ()
    torchrun_flags: Sequence[Flag[Any]] = ()  # these also have a PET_* variable


class Options:
    def __init__(self, given: dict[Flag[Any], tuple[str, str]], operands: list[str]) -> None:
        self.operands = operands
        self._sources = {flag: source for flag, (source, _) in given.items()}
        self._values = {flag: _convert(flag, source, text) for flag, (source, text) in given.items()}

    def __getitem__(self, flag: Flag[T]) -> T:
        value: T = self._values.get(flag, flag.default)
        return value

    def __contains__(self, flag: Flag[Any]) -> bool:
        return flag in self._values

    def source(self, flag: Flag[Any]) -> str:
        """The flag as it was typed, or the variable that stood for it."""
        return self._sources.get(flag, f"--{flag.name}")


class HelpWanted(Exception):
    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax


def parse(syntax: Syntax, arguments: Sequence[str]) -> Options:
    """Flags end at the first operand or at `--`. What follows is not looked at."""
    flags = [*syntax.torchrun_flags, *syntax.flags]
    spellings = {spelling: flag for flag in flags for spelling in flag.spellings()}
    given: dict[Flag[Any], tuple[str, str]] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word in ("-h", "--help"):
            raise HelpWanted(syntax)
        typed, text = _split(word)
        flag = spellings.get(typed)
        if flag is None:
            raise _unknown(syntax, typed if word.startswith("--") else word, flags)
        if flag.value_name is None:
            if text is not None:
                raise UsageError(f"{typed} takes no value; write it alone")
            text = "1"
        elif text is None:
            if not rest or _split(rest[0])[0] in (*spellings, "--"):
                raise UsageError(f"{typed} needs a value, as in {typed} {flag.value_name}")
            text = rest.pop(0)
        given[flag] = typed, text

    for flag in flags:
        pet = flag.variable("PET_") if flag in syntax.torchrun_flags else None
        for variable in filter(None, (flag.variable("INSTEP_"), pet, flag.last_variable)):
            if value := os.environ.get(variable):
                given.setdefault(flag, (variable, value))
    return Options(given, rest)


def _split(word: str) -> tuple[str, str | None]:
    """Splits --flag=VALUE, -fVALUE and -f=VALUE."""
    if word.startswith("--"):
        typed, equals, text = word.partition("=")
        return typed, text if equals else None
    return word[:2], word[2:].removeprefix("=") or None


def _convert(flag: Flag[T], source: str, text: str) -> T:
    try:
        return flag.convert(text)
    except ValueError as error:
        raise UsageError(f"{source}: {text!r} {error}") from None


def _unknown(syntax: Syntax, typed: str, flags: Sequence[Flag[Any]]) -> UsageError:
    import difflib

    name = typed.lstrip("-").replace("_", "-")
    names = [flag.name for flag in flags]
    near = [known for known in names if name and known.startswith(name)]
    near = near or difflib.get_close_matches(name, names, n=1, cutoff=0.75)
    advice = f"did you mean --{' or --'.join(near)}?" if near else f"see `instep {syntax.command} --help`"
    return UsageError(f"`instep {syntax.command}` has no flag {typed}; {advice}")
