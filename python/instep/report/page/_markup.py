"""Builds HTML. Whatever is not `Markup` already is escaped, so users' text stays text."""

import html
from collections.abc import Iterable, Sequence

from instep.launch._messages import plain


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, and one at its end is dropped, as in `class_`."""
    words = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(it)}"' for key, it in attributes.items())
    return Markup(f"<{name}{words}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(it if isinstance(it, Markup) else _text(it) for it in children))


def table(head: Sequence[str], rows: Iterable[Sequence[object]], kind: str) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    heading = tag("thead", tag("tr", *(tag("th", title) for title in head)))
    return tag("div", tag("table", heading, tag("tbody", *body), class_=kind), class_="wide")


def _text(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(plain(value))
