"""Bounds events.jsonl. Old events of the commonest kinds go first, so rare ones such as verdicts stay."""

import json
from collections import Counter
from pathlib import Path

MOST_BYTES = 8 << 20


def trim_events(path: Path, most_bytes: int = MOST_BYTES) -> None:
    """Leaves at most half as many bytes. One `trimmed` event counts all that have ever gone."""
    if path.stat().st_size <= most_bytes:
        return
    events = [(_name_of(line), line) for line in path.read_bytes().splitlines(keepends=True)]
    gone: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for name, line in events:
        if name == "trimmed":
            gone.update(json.loads(line)["counts"])
        elif name:
            sizes[name] += len(line)
    share = _fair_share(list(sizes.values()), most_bytes // 2)
    kept: list[bytes] = []
    place, until = 0, b""
    for name, line in events:
        if sizes[name] > share and sizes[name] > len(line):  # the newest of a kind stays
            sizes[name] -= len(line)
            gone[name] += 1
            place, until = len(kept), line
        elif name in sizes:
            kept.append(line)
    if until:
        note = {"time": json.loads(until).get("time", 0), "event": "trimmed", "counts": gone}
        kept.insert(place, json.dumps(note).encode() + b"\n")
        part = Path(f"{path}.part")
        part.write_bytes(b"".join(kept))
        part.replace(path)


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that any may keep, if those that need less keep all."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > room:
            return room // left
        room -= size
    return max(sizes, default=0)


def _name_of(line: bytes) -> str:
    """Empty for a line that a full disk has cut short."""
    try:
        return str(json.loads(line)["event"])
    except (ValueError, LookupError, TypeError):
        return ""
