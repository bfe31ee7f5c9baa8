"""A run as one HTML file, which has no script and loads nothing."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from instep.report._accounts import Moment, command_of, end_of, moments_of
from instep.report._history import History
from instep.report._wording import counted, duration, unseen_waits
from instep.report.page import _charts, _tables
from instep.report.page._columns import Window
from instep.report.page._markup import Markup, tag

_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
# A run that is much longer gets a second look at its end, of which the run directory keeps every second.
_CLOSE_UP = 180


def page_of(history: History) -> str:
    style = Markup(Path(__file__).with_name("style.css").read_text())
    head = tag("head", Markup(_HEAD), tag("title", f"instep run {history.id}"), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', *_sections(history)), lang='en')}\n"


def _sections(history: History) -> Iterator[Markup]:
    start, end = history.started, max(end_of(history), history.started + 1)
    moments = list(moments_of(history))
    yield _header(history, end - start)
    verdict = tag("pre", history.verdict_text.rstrip())
    if history.verdict and history.status:
        yield _section("Verdict" if _ended_in_verdict(history) else "Last verdict", verdict)
    yield from _charts_of(history, moments, Window(start, start, end))
    if end - start > 10 * _CLOSE_UP:
        recent = Window(start, end - _CLOSE_UP, end)
        charts = _charts_of(history, moments, recent)
        title = tag("summary", f"The last {duration(_CLOSE_UP)}, close up")
        yield tag("details", title, *charts, class_="close-up")
    yield _section("Time lost", _tables.losses(history, end - start))
    if history.verdict and not history.status:
        yield _section("Last verdict", verdict)
    if history.spans:
        yield _section("Ranks", _tables.ranks(history))
    if skips := _tables.skips(history):
        yield _section("Skips", skips)
    yield _section("Events", _tables.events(history, moments))


def _ended_in_verdict(history: History) -> bool:
    turns = [it.name for it in history.events if it.name in ("verdict", "launched", "regrouped")]
    return turns[-1:] == ["verdict"]


def _header(history: History, seconds: float) -> Markup:
    match history.status:
        case None:
            outcome, kind = "still running, or its supervisor was killed", "open"
        case 0:
            outcome, kind = "finished", "good"
        case status if status > 128:
            outcome, kind = f"stopped by signal {status - 128}", "open"
        case status:
            outcome, kind = f"failed with status {status}", "bad"
    facts = [time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(history.started)), duration(seconds)]
    facts += [counted(len(history.spans), "rank")] if history.spans else []
    facts += [counted(len(set(history.hosts.values())), "host")] if history.hosts else []
    return tag(
        "header",
        tag("h1", f"Run {history.id} ", tag("span", outcome, class_=kind)),
        tag("p", " · ".join(facts), " · ", tag("code", command_of(history))),
        _tables.figures(history),
    )


def _charts_of(history: History, moments: list[Moment], window: Window) -> Iterator[Markup]:
    legend = _legend(_charts.ACTIVITIES | {"idle": "not running"})
    if not history.spans:
        legend = tag("small", "This run has recorded nothing of its ranks.")
    yield _section("Timeline", _charts.timeline(history, moments, window), legend)
    if history.on_device:
        yield tag("p", unseen_waits(several_hosts=bool(history.hosts)))
    if chart := _charts.step_times(history, window):
        yield _section("Step time", chart, _legend({"mean": "mean", "slowest": "slowest second of any rank"}))


def _legend(names: Mapping[str, str]) -> Markup:
    return tag("small", *(tag("span", tag("b", class_=key), name) for key, name in names.items()))


def _section(title: str, body: Markup, legend: Markup | str = "") -> Markup:
    return tag("section", tag("div", tag("h2", title), legend, class_="title"), body)
