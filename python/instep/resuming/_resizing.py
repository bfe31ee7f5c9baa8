"""Makes a rank's own state out of those of another number of ranks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from instep._core import JobCall, Refused
from instep.job import _parcels, _random
from instep.loader._sampler import Sampler
from instep.resuming import _deal, _entries, _loaders, _plain, _streams
from instep.resuming._deal import Deal, Loop, Standing
from instep.resuming._likeness import alike
from instep.resuming._place import LoopStart, Place, parts_of

if TYPE_CHECKING:
    from instep.job._progress import Progress

Own = dict[str, Any]  # one of a checkpoint's `ranks`

_SHARED_PLACE = (
    "every rank goes on from the same place in state[{!r}]. With another number of ranks it may repeat or "
    "miss samples, and unless it picks its part by the rank, all ranks read the same"
)
_BEGINS_AFRESH = "with another number of ranks, state[{!r}] begins its pass afresh, and may repeat samples"


def misfits(job: "Progress", checkpoint: dict[str, Any]) -> Iterator[str]:
    ranks, facts = checkpoint["ranks"], checkpoint["job"]
    if len(ranks) != job.link.size and not (facts["finished"] or facts["stopped"]):
        yield from _misfits_of_streams(job, ranks)


def _misfits_of_streams(job: "Progress", ranks: list[Own]) -> Iterator[str]:
    for obstacle in _obstacles(job, [it["loaders"] for it in ranks]):
        yield f"{obstacle} to {job.link.size} ranks, so it needs {len(ranks)}"


def obstacle_to_growing(job: "Progress") -> str:
    """Why more ranks would refuse the state as it is now, if they would. All ranks call it."""
    states = {name: it.state_dict() for name, it in job.state.named(job.state.loaders)}
    own = _parcels.pack(_plain.made_plain(states, "state"))
    ranks = [_parcels.unpack(it, torch.device("cpu")) for it in job.link.team.exchange(JobCall.SAVE, own)]
    return next((f"{it} again" for it in _obstacles(job, ranks)), "")


def _obstacles(job: "Progress", ranks: list[dict[str, Any]]) -> Iterator[str]:
    """A stream would begin again, or two ranks would read the same part of it."""
    for name, entry in job.state.named(job.state.loaders):
        states = [it.get(name) for it in ranks]
        if _loaders.is_ours(entry):
            is_own = isinstance(entry.dataset, IterableDataset) and any(map(_loaders.has_datasets, states))
        else:
            is_own = not begins_afresh(entry) and not _all_alike(states)
        if is_own:
            yield f"state[{name!r}] holds each rank's own place in its data, which cannot be dealt"


def begins_afresh(entry: Any) -> bool:
    """Whether the state of this loader is only a place in one pass, which the loop's deal stands for."""
    indexed = isinstance(entry, DataLoader) and not isinstance(entry.dataset, IterableDataset)
    return indexed or isinstance(entry, Sampler) or _loaders.is_ours(entry)


class Redeal(NamedTuple):
    """Where a rank stands if the rest of the loop is dealt again."""

    deal: Deal | None
    place: Place

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "Redeal":
        loop, finished = checkpoint["job"]["loop"], checkpoint["job"]["finished"]
        standings = [standing_of(it, LoopStart.deal_in(it["loop_start"]), loop) for it in checkpoint["ranks"]]
        deal = loop and _deal.for_other_ranks(loop, standings, finished=finished)
        ran_out = all(it.ran_out for it in standings)
        return cls(deal, Place(loop, 0, deal.first_index if deal else 0, ran_out=ran_out))


class Doubts:
    """About the loaders in the Job's state. They matter only once a loop runs."""

    def __init__(self, job: "Progress", ranks: list[Own]) -> None:
        self._job = job
        self._misfits = list(_misfits_of_streams(job, ranks))  # of a Job that had finished
        self._warnings: list[tuple[Any, str]] = []
        for name, entry in job.state.named(job.state.loaders):
            if not begins_afresh(entry):
                self._warnings.append((None, _SHARED_PLACE.format(name)))
            elif any(_may_be_in_a_pass(entry, it["loaders"].get(name)) for it in ranks):
                self._warnings.append((entry, _BEGINS_AFRESH.format(name)))

    def settle(self, iterable: object) -> None:
        if self._misfits:
            raise Refused(f"this Job cannot be extended: {'; '.join(self._misfits)}")
        for entry, text in self._warnings:
            if not any(entry is part for part in parts_of(iterable)):  # those have the loop's deal
                self._job.warn_once(text)


def _may_be_in_a_pass(entry: Any, saved: Any) -> bool:
    if isinstance(entry, Sampler):
        return bool(0 < saved["taken"] < saved["length"] // saved["ranks"])
    return not _loaders.is_ours(entry) or bool(saved["pass"] and not saved["pass"]["finished"])


class Resizing:
    """All ranks make one together, and call `reseed` together."""

    def __init__(self, job: "Progress", checkpoint: dict[str, Any]) -> None:
        self._job = job
        ranks, rank = checkpoint["ranks"], job.link.rank
        starts = [LoopStart.from_plain(it["loop_start"]) for it in ranks]
        self._now = [_random.from_plain(it["random"]) for it in ranks]
        self._heads, self._starts = [it.head for it in starts], [it.random for it in starts]
        model = rank if rank < len(ranks) else 0
        deal, place = Redeal.of(checkpoint)
        self._start = starts[model]._replace(deal=deal)
        self.own: Own = _entries.cloned(
            {
                "place": tuple(place),
                "stops": any(it["stops"] for it in ranks),
                "metrics": _summed([it["metrics"] for it in ranks[rank :: job.link.size]]),
                "dicts": self._dicts(ranks),
                "buffers": _persistent(ranks[model]["buffers"], checkpoint["state"]),
            }
            | self._loaders(ranks)
        )
        self.reseed()

    def reseed(self) -> None:
        """The script may seed at any place on its way to the resume point, so each is looked at."""
        job = self._job
        leaders = _streams.seeded_alike(job)
        now, head, start = (
            _streams.stream_for(job.link.rank, it, leaders, job.state.device)
            for it in (self._now, self._heads, self._starts)
        )
        self.own["random"] = _random.as_plain(now)
        self.own["loop_start"] = self._start._replace(head=head, random=start).as_plain()

    def _dicts(self, ranks: list[Own]) -> dict[str, Any]:
        job, old = self._job, [it["dicts"] for it in ranks]
        for name in old[0] if job.link.rank == 0 else ():
            kept, gone = ([it[name] for it in its] for its in (old[: job.link.size], old[job.link.size :]))
            if lost := _keys_lost(kept, gone):
                keys = ", ".join(map(repr, lost))
                job.warn_once(f"the ranks that are gone had their own {keys} in state[{name!r}], now dropped")
        if job.link.rank < len(ranks):
            return dict(old[job.link.rank])
        return _common(old, dict(job.state.named(job.state.dicts)))

    def _loaders(self, ranks: list[Own]) -> Own:
        loaders, left_open = {}, set(ranks[0].get("left_open", ()))
        for name, entry in self._job.state.named(self._job.state.loaders):
            states = [it["loaders"].get(name) for it in ranks]
            if isinstance(entry, Sampler):
                loaders[name] = states[0] | {"earlier": [], "taken": 0}
            elif not begins_afresh(entry) and _all_alike(states):
                loaders[name] = states[0]
            elif isinstance(entry, DataLoader) and not _loaders.is_ours(entry):
                left_open.add(name)  # torchdata's has begun a pass, by being asked for its state
        return {"loaders": loaders, "left_open": sorted(left_open)}


def standing_of(own: Own, deal: Deal | None, loop: Loop | None) -> Standing:
    place = Place(*own["place"])
    if place.loop != loop:
        return Standing(None, 0)
    deal = deal if deal and deal.loop == loop else None
    standing = Standing(deal, place.taken, place.batch_index, place.ran_out)
    loader = own.get("loader")
    if not (place.has_begun and loader and loader["pass"]) or loader["settings"]["dataset's length"] is None:
        return standing
    # An instep.DataLoader leaves out a batch whose samples have all failed, and may give others out of order.
    order, skipped = loader["pass"]["order"], deal.skip if deal and not deal.earlier else 0
    return standing._replace(
        taken=order["drawn"] - skipped, gaps=tuple(order["open"]), batch=loader["settings"]["batch_size"] or 0
    )


def _summed(ranks: list[dict[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    sums: dict[str, tuple[float, float]] = {}
    for name, (total, weights) in (item for totals in ranks for item in totals.items()):
        before = sums.get(name, (0.0, 0.0))
        sums[name] = before[0] + total, before[1] + weights
    return sums


def _persistent(buffers: dict[str, dict[str, Any]], state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The script makes the others, perhaps from the rank or the number of ranks."""
    return {name: {key: it for key, it in its.items() if key in state[name]} for name, its in buffers.items()}


def _common(old: list[dict[Any, Any]], made: dict[Any, Any]) -> dict[Any, Any]:
    """For a new rank. What was each rank's own, such as a count, starts as the script has `made` it."""
    values = {key: it for key, it in made.items() if any(key in its for its in old)}
    for key in old[0]:
        theirs = [it[key] for it in old if key in it]
        if len(theirs) < len(old):
            continue
        if key not in made or _all_alike(theirs):
            values[key] = theirs[0]
        elif all(isinstance(it, dict) for it in (*theirs, made[key])):
            values[key] = _common(theirs, made[key])
    return values


def _keys_lost(kept: list[dict[Any, Any]], gone: list[dict[Any, Any]]) -> list[Any]:
    lost = []
    for key, value in (item for it in gone for item in it.items()):
        if key not in lost and not any(key in it and alike(it[key], value) for it in kept):
            lost.append(key)
    return lost


def _all_alike(values: list[Any]) -> bool:
    return all(alike(values[0], it) for it in values[1:])
