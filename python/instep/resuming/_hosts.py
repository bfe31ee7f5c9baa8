"""Finds the newest state of a Job among the copies and disks of all hosts, and brings it to each.

The first rank of a host acts for it.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall, Refused
from instep.job._team import Link, tell
from instep.rank import _boot
from instep.resuming import _copies, _folder, _restoring
from instep.resuming._checkpoint import Checkpoint, Identity, is_of_this_launch
from instep.resuming._folder import Folder
from instep.resuming._restoring import Found

if TYPE_CHECKING:
    from instep.job._progress import Progress

_CHUNK_BYTES = 8 << 20

Offer = dict[str, Any]


def keepers_of(link: Link, folder: Path) -> list[int]:
    """For each host, the first that sees the same folder. Only that one locks it, writes and prunes."""
    token = os.urandom(8).hex()

    def probe_of(its: str) -> Path:
        return folder / f".host-{its}{_folder.UNFINISHED}"

    def leave_probe() -> str:
        with contextlib.suppress(OSError):  # its keeper will say why, as it locks the folder
            folder.mkdir(parents=True, exist_ok=True)
            probe_of(token).touch()
        return token

    def first_seen() -> int:
        return next((host for host in range(link.host) if os.path.exists(probe_of(tokens[host]))), link.host)

    try:
        tokens = _on_each_host(link, leave_probe)
        return _on_each_host(link, first_seen)
    finally:
        with contextlib.suppress(OSError):
            probe_of(token).unlink()


def finished_launches(link: Link) -> set[str]:
    """As any host knows them, since one that was cut off never heard of the end."""

    def on_this_host() -> list[str]:
        state = os.environ.get(_boot.STATE_VARIABLE)
        return [it.name for it in (Path(state).parent / _boot.FINISHED).glob("*")] if state else []

    return set().union(*_on_each_host(link, on_this_host)) if link.spans_hosts else set(on_this_host())


def find_state(
    job: "Progress", identity: Identity, folder: Folder, copy: int, keepers: list[int], *, locks: bool
) -> Found | None:
    """`copy` is the descriptor of what this host's supervisor holds, or -1."""
    link = job.link
    own = _Holding(folder, copy, keeps=keepers[link.host] == link.host, locks=locks)
    offers = _on_each_host(link, own.offer)
    if (source := _host_with_newest(offers, link)) is None:
        return None
    best = offers[source]
    if link.place == 0:
        _warn_if_passed_over(offers[link.host], best, folder)
    _on_each_host(link, lambda: own.require_fit(job, identity) if link.host == source else None)

    def file_on(host: int) -> str | None:
        """None if the host lacks the state, and empty if its supervisor has it."""
        seen = offers[host], offers[keepers[host]] if offers[keepers[host]].get("file") else {}
        return next((it["file"] for it in seen if it.get("digest") == best["digest"]), None)

    files = list(map(file_on, range(len(offers))))
    lacking = [host for host, file in enumerate(files) if file is None]
    received = _stream(link, folder, own.path, source, best["bytes"], lacking) if lacking else -1
    try:
        path = folder.path / file if (file := files[link.host]) else None
        shown = os.fspath(path or _seen_by_others(received if received >= 0 else copy))
        readable = Path(_on_each_host(link, lambda: _verified(shown, best["digest"], received))[link.host])
        checkpoint = _folder.read(readable)
        # The descriptors stay open until all have read.
        link.team.exchange(JobCall.START, b"")
    except BaseException:
        if received >= 0:
            os.close(received)
        raise
    highest = max(it["order"][0] for it in offers if "order" in it)
    return Found(checkpoint, path, is_saved=all(files), received=received, highest_generation=highest)


class _Holding:
    """The newest state that this host has."""

    path: Path | None = None
    _checkpoint: Checkpoint | None = None

    def __init__(self, folder: Folder, copy: int, *, keeps: bool, locks: bool) -> None:
        self._folder, self._keeps, self._locks = folder, keeps, locks
        self._copy = _seen_by_others(copy) if copy >= 0 else None

    def offer(self) -> Offer:
        if self._keeps:
            try:
                self.path, self._checkpoint = _restoring.newest_on_this_host(
                    self._folder, self._copy, self._locks
                )
            except _folder.Unusable as obstacle:
                return {"obstacle": str(obstacle)}
        elif self._copy:
            self.path, self._checkpoint = self._copy, _folder.read(self._copy)
        if self.path is None or self._checkpoint is None:
            return {}
        # Copies of one resume point differ in how many ranks' records had arrived from there.
        known = sum(it.get("at_point", True) for it in self._checkpoint["ranks"])
        return {
            "id": self._checkpoint["job"]["id"],
            "current": is_of_this_launch(self._checkpoint),
            "order": (*_folder.order_of(self._checkpoint), known),
            "digest": _folder.digest_of(self.path),
            "bytes": self.path.stat().st_size,
            "file": "" if self.path is self._copy else self.path.name,
        }

    def require_fit(self, job: "Progress", identity: Identity) -> None:
        assert self._checkpoint is not None
        path = None if self.path is self._copy else self.path
        _restoring.require_state_fits(job, identity, self._checkpoint, path)


def _host_with_newest(offers: list[Offer], link: Link) -> int | None:
    holders = [host for host, offer in enumerate(offers) if "digest" in offer]
    holders = [host for host in holders if offers[host]["current"]] or holders
    for host in holders:
        if offers[host]["id"] != offers[holders[0]]["id"]:
            first, other = holders[0] * link.ranks_per_host, host * link.ranks_per_host
            raise Refused(
                f"the hosts of ranks {first} and {other} hold checkpoints of different jobs; move those of "
                "one elsewhere"
            )
    if not holders and (obstacle := next((it["obstacle"] for it in offers if "obstacle" in it), None)):
        raise Refused(obstacle)
    # A copy wins a tie, since a restart is not held to the config.
    return max(holders, key=lambda host: (offers[host]["order"], not offers[host]["file"]), default=None)


def _warn_if_passed_over(own: Offer, best: Offer, folder: Folder) -> None:
    if own.get("file") and (own["id"] != best["id"] or own["order"] > best["order"]):
        path = folder.path / own["file"]
        text = f"warning: checkpoint {path} is passed over, since the running job did not begin from it"
        tell("warning", text, path=str(path))


def _stream(link: Link, folder: Folder, own: Path | None, source: int, size: int, lacking: list[int]) -> int:
    """Returns a descriptor of what this rank has received, or -1."""
    with contextlib.ExitStack() as files:
        acts = link.place == 0
        giving = files.enter_context(own.open("rb")) if own and link.host == source else None
        taking = None
        if acts and link.host in lacking:
            if _copies.has_room(size):
                taking = files.enter_context(os.fdopen(os.memfd_create("instep-copy"), "w+b"))
            else:
                folder.path.mkdir(parents=True, exist_ok=True)
                taking = files.enter_context(tempfile.TemporaryFile(dir=folder.path))
        for _ in range(0, size, _CHUNK_BYTES):
            chunks = link.team.pass_to(JobCall.START, giving.read(_CHUNK_BYTES) if giving else b"", lacking)
            if taking:
                taking.write(chunks[source])
        return os.dup(taking.fileno()) if taking else -1


def _seen_by_others(descriptor: int) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")


def _verified(path: str, digest: str, received: int) -> str:
    if received >= 0:
        _folder.verify(Path(path))
    if _folder.digest_of(Path(path)) != digest:
        raise dist.DistError(f"{path} is not the state that the hosts have chosen")
    return path


def _on_each_host(link: Link, action: Callable[[], Any]) -> list[Any]:
    """All ranks call it, and get each host's result, or the first error."""
    try:
        own = {"result": action()} if link.place == 0 else {}
    except Exception as error:
        with contextlib.suppress(dist.DistError):
            link.team.exchange(JobCall.START, json.dumps({"error": str(error)}).encode())
        raise
    hosts = link.team.exchange(JobCall.START, json.dumps(own).encode())[:: link.ranks_per_host]
    results = []
    for host, outcome in enumerate(map(json.loads, hosts)):
        if "error" in outcome:
            echo = Refused(outcome["error"])
            echo.add_note(f"{ECHO_PREFIX}raised on rank {host * link.ranks_per_host}")
            raise echo
        results.append(outcome["result"])
    return results
