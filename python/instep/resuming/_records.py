"""Writes what is a rank's own on its shelf, and reads all ranks' records back for a checkpoint."""

import contextlib
import operator
import os
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall, Shelf, read_shelves
from instep.job import _random, _torch
from instep.job._copies import PER_PARAMETER
from instep.job._metrics import Metrics, Records
from instep.rank._timers import keeps_nccl_watchdog
from instep.resuming import _buffers
from instep.resuming._likeness import alike
from instep.resuming._pickling import Pickler
from instep.resuming._place import Place
from instep.resuming._settled import Settled, Values

if TYPE_CHECKING:
    from instep.job._progress import Progress
    from instep.job._step import Turn

# A record's parts. The random state has four, and the buffers take the rest.
_SHARED, _OWN, _LOOP_START, _DICTS, _LOADERS, _RANDOM, _BUFFERS = 0, 1, 2, 3, 4, 5, 9

_NO_LISTS = dict.fromkeys(PER_PARAMETER)
_forward_sync_of = operator.attrgetter("require_forward_param_sync")


class Recorder:
    def __init__(self, job: "Progress") -> None:
        self._job = job
        self._shelf = Shelf(job.link.team)
        self._own_at_vote = (0, False)
        self.point = 0
        self.step_count = -1  # at that point
        self.place = Place()
        self.loop_start = b""
        self.loaders_place: Callable[[], Any] = lambda: None  # of the loop's instep.DataLoader
        self.left_open: set[str] = set()  # loaders in `state` whose latest pass was left by a `break`
        self._loaders_just_loaded = False
        self._dumps = Pickler().dumps
        self._settled: Settled | None = None
        self._open: list[int] = []
        weakref.finalize(self, _close_all, self._open).atexit = False
        link = job.link
        near = self._open_on_this_host(self._shelf.descriptor)
        far = self._open_on_this_host(self._shelf.far_descriptor) if link.spans_hosts else []
        self._shelves = [
            (near[place], None) if host == link.host else (far[place], host)
            for host, place in (divmod(rank, link.ranks_per_host) for rank in range(link.size))
        ]
        self.refresh()

    def _open_on_this_host(self, own: int) -> list[int]:
        """Every rank holds every shelf of its host open, so that each outlives its owner."""
        link = self._job.link
        paths = link.team.exchange(JobCall.START, b"/proc/%d/fd/%d" % (os.getpid(), own))
        for rank in range(link.rank - link.place, link.rank - link.place + link.ranks_per_host):
            try:
                self._open.append(os.open(paths[rank], os.O_RDONLY))
            except (FileNotFoundError, ProcessLookupError):
                raise dist.DistBackendError(f"{ECHO_PREFIX}rank {rank} has ended") from None
        return self._open[-link.ranks_per_host :]

    def refresh(self) -> None:
        state = self._job.state
        self._device_may_abort = state.device.type != "cpu" and keeps_nccl_watchdog()
        self.buffers = _buffers.Buffers(state)
        self._small = state.named([*state.small, *state.scalers])
        self._optimizers = state.named(state.optimizers)
        self._dicts, self._loaders = state.named(state.dicts), state.named(state.loaders)

    def note_load(self) -> None:
        self._loaders_just_loaded = True

    def at_point(self, place: Place, *, fetches: bool = True) -> None:
        """A batch that is in hand will be fetched again, so what that changes stays as it was before."""
        if self._device_may_abort:
            # The wait also ends when the backend gives a call up, and then nothing behind it is right.
            _torch.wait_for(self._job.state.device)
            self._job.link.team.throw_if_broken()
        if fetches:
            self._before_fetch = self._moving_parts()
        # This may wait for the device for ever, and a donor must then find the last point's number.
        self._put_point(place, self._values(self._small), self._before_fetch, cut_short=False)
        self.point, self.place, self.step_count = self.point + 1, place, self._job.step_count

    def as_it_stands(self, *, trusts_device: bool = True) -> None:
        """Stands in for the resume point after a committed step, which this rank has not reached."""
        if self.step_count != self._job.step_count:
            values = self._values(self._small)
            if self._settled and not trusts_device:
                values = self._settled.in_place_of(values)
            self._put_point(self._next_place, values, self._moving_parts(), cut_short=True)

    def at_vote(self, turn: "Turn", records: Records) -> None:
        """If this rank dies now, the others may still commit the step."""
        job = self._job
        self._next_place = self.place.after(turn.length, filler=turn.filler, ran_out=turn.ran_out)
        recorded = () if turn.filler else records
        own = tuple(self._next_place), job.metrics.totals, recorded, job.wants_to_stop, turn.real
        self._own_at_vote = job.metrics.changes + len(recorded), job.wants_to_stop
        self._put(self.point, b"", own, self._copies_of_dicts(), self._moving_parts())

    def at_commit(self) -> None:
        """On a device. A scaler's `state_dict` would wait for it."""
        others = [(name, it) for name, it in self._small if not isinstance(it, torch.amp.GradScaler)]
        self._settled = Settled(self._values(others))

    def _moving_parts(self) -> tuple[bytes, ...]:
        named, place = self._loaders_states(), self.loaders_place()
        loaders = self._dumps((named, place, sorted(self.left_open))) if named or place else b""
        return loaders, *_random.capture(self._job.state.device)

    def _loaders_states(self) -> dict[str, Any]:
        if not self._loaders_just_loaded:
            return {name: it.state_dict() for name, it in self._loaders}
        self._loaders_just_loaded = False
        # torchdata's loader makes its iterator again when it is first asked, and draws a seed for that.
        with _random.put_back(self._job.state.device):
            return self._loaders_states()

    def _copies_of_dicts(self) -> dict[str, Any]:
        return {name: dict(it) for name, it in self._dicts} if self._dicts else {}

    def _values(self, small: list[tuple[str, Any]]) -> Values:
        return Values(
            {name: entry.state_dict() for name, entry in small} if small else {},
            {name: [group | _NO_LISTS for group in it.param_groups] for name, it in self._optimizers},
            self._copies_of_dicts(),
            self._job.metrics.totals,
        )

    def _put_point(self, place: Place, values: Values, moving: tuple[bytes, ...], *, cut_short: bool) -> None:
        job = self._job
        position = job.epoch, job.outer_loops, place.loop, job.stopped, cut_short
        shared = position, values.small, values.settings, list(map(_forward_sync_of, job.state.ddps))
        own = tuple(place), values.totals, (), job.wants_to_stop, job.unmended
        self._put(self.point + 1, self._dumps(shared), own, values.dicts, moving)

    def _put(
        self, point: int, shared: bytes, own: object, dicts: dict[str, Any], moving: tuple[bytes, ...]
    ) -> None:
        """A vote's record has nothing `shared`."""
        pickled = self._dumps(dicts) if dicts else b""
        buffers = self.buffers.gather()
        parts = shared, self._dumps(own), self.loop_start, pickled, *moving, self.buffers.layout
        job = self._job
        own_changed = self._own_at_vote != (job.metrics.changes, job.wants_to_stop)
        self._shelf.put(point, job.step_count, not shared, parts, buffers, own_changed)

    def read_all(self) -> "Reading | None":
        """None if the shelves have no resume point that fits this rank's parameters."""
        found = read_shelves(self._shelves, self._job.step_count)
        if found is None:
            return None
        point, ranks = found[0], [_RankRecords(*three) for three in found[1]]
        reached = [(pickle.loads(it.now[_SHARED]), it) for it in ranks if it.now]
        shared, witness = min(reached, key=lambda pair: pair[0][0][-1])  # a real point before a stand-in
        if self._job.link.spans_hosts:
            # A rank of another host may have sent nothing since its vote because nothing has changed.
            witness = next((it for its, it in reached if not its[0][-1] and it.is_as_at_vote), witness)
        own = [_own_of(rank, ranks, witness) for rank in range(len(ranks))]
        position, small, settings, forward_sync = shared
        position = (*position[:-1], any(its[0][-1] for its, _ in reached))
        return Reading(point, position, small, settings, forward_sync, own)


@dataclass(frozen=True)
class Reading:
    point: int
    position: tuple[Any, ...]
    small: dict[str, Any]
    settings: dict[str, Any]
    forward_sync: list[bool]
    ranks: list[dict[str, Any]]


@dataclass(frozen=True)
class _RankRecords:
    now: list[bytes] | None
    before: list[bytes] | None
    vote: list[bytes] | None

    @property
    def latest(self) -> list[bytes]:
        return self.now or self.vote or []

    @property
    def is_as_at_vote(self) -> bool:
        return self.vote is not None and self.latest[_DICTS:_BUFFERS] == self.vote[_DICTS:_BUFFERS]


def _own_of(rank: int, ranks: list[_RankRecords], witness: _RankRecords) -> dict[str, Any]:
    records = ranks[rank]
    parts = list(records.latest)
    dicts = _dicts_in(parts)
    cut_short = records.now is None or pickle.loads(records.now[_SHARED])[0][-1]
    if cut_short and records is not witness and witness.vote and witness.now:
        # What two ranks had alike at the vote, the rest of the iteration would have kept alike.
        for part in range(_RANDOM, _BUFFERS):
            if parts[part] == witness.vote[part]:
                parts[part] = witness.now[part]
        dicts = _followed(dicts, _dicts_in(witness.vote), _dicts_in(witness.now))
    place, totals, recorded, stops, real = pickle.loads(parts[_OWN])
    metrics = Metrics()
    metrics.totals = totals
    metrics.add(recorded)
    # A step with fillers ends by mending the buffers, which this record came before.
    source = ranks[real[0]] if real and real[0] != 0 else records
    ran_filler = real and real[0] == 0 and rank not in real
    buffers = (records.before if ran_filler else None) or source.latest
    loaders, loaders_place, left_open = pickle.loads(parts[_LOADERS]) if parts[_LOADERS] else ({}, None, [])
    return {
        "place": place,
        "at_point": not cut_short,
        "stops": stops,
        "metrics": metrics.take(),
        "dicts": dicts,
        "loaders": loaders,
        "loader": loaders_place,
        "left_open": left_open,
        "random": _random.as_plain(_random.RandomState(*parts[_RANDOM:_BUFFERS])),
        "loop_start": pickle.loads(parts[_LOOP_START]).as_plain(),
        # An average's buffers change after the vote, so the donor's stand in for them.
        "buffers": _buffers.unpack(buffers[_BUFFERS:], trained_only=buffers is not source.now),
    }


def _dicts_in(parts: list[bytes]) -> Any:
    return pickle.loads(parts[_DICTS]) if parts[_DICTS] else {}


def _followed(own: Any, before: Any, after: Any) -> Any:
    """`own`, changed wherever it was as another rank's value was `before` that changed."""
    if all(isinstance(it, dict) for it in (own, before, after)):
        changed = {
            key: _followed(own[key], before[key], after[key]) for key in own if key in before and key in after
        }
        # That two ranks had nothing shows no likeness.
        return (
            own
            | changed
            | ({key: after[key] for key in after if key not in before} if own and alike(own, before) else {})
        )
    return after if alike(own, before) and not (isinstance(own, list | set) and not own) else own


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptor)
