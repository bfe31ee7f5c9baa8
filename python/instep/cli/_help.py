"""Writes a command's --help."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from instep.cli._parser import Flag, Syntax

_WIDTH = 100
_COLUMN = 32


def help_text(syntax: Syntax) -> str:
    usage = f"usage: instep {syntax.command} {syntax.operands}".rstrip()
    parts = [usage, textwrap.fill(syntax.description, _WIDTH)]
    if syntax.flags:
        example = f"--{syntax.flags[0].name} is {syntax.flags[0].variable('INSTEP_')}"
        parts.append(_section(f"Flags (each is also a variable: {example}):", syntax.flags))
    if syntax.torchrun_flags:
        title = "torchrun's flags (also with underscores, and as INSTEP_* or PET_* variables):"
        parts.append(_section(title, syntax.torchrun_flags))
    return "\n\n".join(parts)


def _section(title: str, flags: Sequence[Flag[Any]]) -> str:
    return "\n".join([title, *(line for flag in flags for line in _lines(flag))])


def _lines(flag: Flag[Any]) -> Iterator[str]:
    head = "  " + " ".join(filter(None, [flag.short and f"{flag.short},", f"--{flag.name}", flag.value_name]))
    if len(head) + 2 > _COLUMN:
        yield head
        head = ""
    for line in textwrap.wrap(flag.help, _WIDTH - _COLUMN, break_on_hyphens=False):
        yield head.ljust(_COLUMN) + line
        head = ""
