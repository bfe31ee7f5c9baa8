"""torchrun's flags for the ranks' output."""

import re
from pathlib import Path
from typing import Any

from instep.cli import _values as values
from instep.cli._parser import Flag, Options
from instep.launch._logs import LogRules, Selection, Stream
from instep.launch._messages import say

_USUAL_PREFIX = "[${role_name}${local_rank}]:"


def _selection(text: str) -> Selection:
    if re.fullmatch("[0-3]", text):
        return Selection(every_rank=int(text))
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise ValueError("names no streams; use 1 (stdout), 2 (stderr), 3 (both), or RANK:STREAMS,...")
    return Selection(by_rank=tuple((int(rank), int(bits)) for rank, bits in re.findall(r"(\d+):(\d)", text)))


def _ranks(text: str) -> frozenset[int] | None:
    if text and not all(rank.strip().isdecimal() for rank in text.split(",")):
        raise ValueError("is not a list of ranks like 0,1")
    return frozenset(map(int, text.split(","))) if text else None


def _filters(text: str) -> tuple[str, ...]:
    return tuple(item.replace(",,", ",") for item in re.findall("(?:,,|[^,])+", text))


def _log_dir(text: str) -> Path | None:
    return values.path(text) if text else None


LOG_DIR = Flag("log-dir", "DIR", _log_dir, None, "holds log files (default: logs/ in the run's directory)")
REDIRECTS = Flag(
    "redirects",
    "STREAMS",
    _selection,
    Selection(),
    "send to a log file: 1 is stdout, 2 stderr, 3 both; 0:1,1:3 chooses by rank",
    "-r",
)
TEE = Flag("tee", "STREAMS", _selection, Selection(), "send to a log file and the console", "-t")
PREFIX = Flag(
    "log-line-prefix-template",
    "TEXT",
    str,
    "",
    f"starts each line of --tee; may also use ${{rank}} and ${{hostname}} (default: {_USUAL_PREFIX})",
    last_variable="TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
)
SHOWN_RANKS = Flag("local-ranks-filter", "LIST", _ranks, None, "show only these ranks on the console")
FILTERS = {
    stream: Flag[tuple[str, ...]](
        f"duplicate-{stream.name}-filters",
        "LIST",
        _filters,
        (),
        f"copy lines of --tee that hold one of these to filtered_{stream.name}.log; ,, is a comma",
    )
    for stream in Stream
}
LOGS_SPECS = Flag[str]("logs-specs", "default", values.one_of("default"), "", "plug-ins are not supported")
EVENT_HANDLER = Flag[str](
    "event-log-handler", "null", values.one_of("null"), "", "only null; events go to events.jsonl"
)

FLAGS: tuple[Flag[Any], ...] = (
    LOG_DIR,
    REDIRECTS,
    TEE,
    PREFIX,
    SHOWN_RANKS,
    *FILTERS.values(),
    LOGS_SPECS,
    EVENT_HANDLER,
)


def log_rules_from(options: Options, role: str, size: int, host_name: str, has_other_hosts: bool) -> LogRules:
    teed = {stream for stream in Stream for rank in range(size) if options[TEE].has(rank, stream)}
    idle: list[Flag[Any]] = [flag for stream, flag in FILTERS.items() if options[flag] and stream not in teed]
    if options[PREFIX] and not teed:
        idle.append(PREFIX)
    for flag in idle:
        say(f"{options.source(flag)} applies only to streams that --tee selects, as in torchrun")
    shown = options[SHOWN_RANKS]
    if shown and min(shown) >= size:
        say(f"{options.source(SHOWN_RANKS)} names no rank below {size}, so no rank's output is shown")
    return LogRules(
        log_dir=options[LOG_DIR],
        redirects=options[REDIRECTS],
        tee=options[TEE],
        shown_ranks=shown,
        prefix_template=options[PREFIX] or _USUAL_PREFIX,
        role=role,
        host_name=host_name,
        has_other_hosts=has_other_hosts,
        filters={stream: options[flag] for stream, flag in FILTERS.items()},
    )
