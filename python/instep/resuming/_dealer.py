"""Deals the rest of an epoch again, in the place of an `instep.Sampler` or a stock `DistributedSampler`."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from instep.job import _torch
from instep.loader._sampler import Sampler, indices_in, order_of
from instep.resuming import _loaders
from instep.resuming._deal import Deal, Loop, Round, Source
from instep.resuming._place import is_indexed, parts_of


@dataclass
class Dealer:
    path: list[tuple[Any, str]]  # from the iterable to its sampler, each part and where it has the next
    sampler: Any
    batch: int
    whole_batches: bool
    evenly: bool  # every rank must have the same number of batches

    @property
    def source(self) -> Source:
        sampler, samples = self.sampler, len(self.sampler.dataset)
        ours = isinstance(sampler, Sampler)
        seat, seats = sampler._rank_and_ranks() if ours else (sampler.rank, sampler.num_replicas)
        length = self._batches(self._first_share(seat, seats), self.batch)
        order = samples, bool(sampler.shuffle), int(sampler.seed or 0)
        return Source(length, None, order, int(seat), int(seats), self.batch)

    def take_up(self, deal: Deal) -> Deal:
        """For one that is pending."""
        source = self.source
        earlier = tuple(it._replace(batch=it.batch or self.batch) for it in deal.earlier)
        # What `drop_last` has left over from an epoch that is at its end makes no more steps.
        over = deal.over or (len(earlier) == 1 and self._uses_up(earlier[0]))
        left = 0 if over else len(_rest(torch.arange(len(self.sampler.dataset), device="cpu"), earlier))
        own, most = (self._batches(self._share(left, seat), self.batch) for seat in (source.seat, 0))
        return Deal(deal.loop, source, earlier, source.length - own, deal.first_index, most, over)

    def indices(self, deal: Deal) -> Iterator[int]:
        sampler, source = self.sampler, self.source
        seed = (sampler.seed or 0) + sampler.epoch  # one that does not shuffle may have None
        rest = _rest(order_of(len(sampler.dataset), sampler.shuffle, seed), deal.earlier)
        own, share = rest[source.seat :: source.seats], self._share(len(rest), source.seat)
        if share > len(own):
            own = torch.cat([own, rest[source.seat % len(rest)].view(1)])
        return indices_in(own[:share])

    @contextlib.contextmanager
    def standing_in(self, deal: Deal) -> Iterator[Iterable[Any]]:
        """Gives the iterable. A pass that has its first batch within the block goes over the rest."""
        stand_in = _StandIn(self, deal)
        for part, _ in self.path:
            if isinstance(part, DataLoader) and is_indexed(part):
                _torch.drop_workers(part)  # those that persist would keep their sampler
        for holder, name in self.path[-1:]:
            vars(holder)[name] = stand_in
        try:
            yield self.path[0][0] if self.path else stand_in
        finally:
            stand_in.deal = None
            for holder, name in self.path[-1:]:
                vars(holder)[name] = self.sampler

    def _batches(self, samples: int, batch: int) -> int:
        return samples // batch if self.whole_batches else -(-samples // batch)

    def _first_share(self, seat: int, seats: int) -> int:
        samples = len(self.sampler.dataset)
        if isinstance(self.sampler, Sampler):
            return len(range(seat, samples, seats))
        return samples // seats if self.sampler.drop_last else -(-samples // seats)

    def _uses_up(self, first: Round) -> bool:
        return not first.gaps and all(
            first.others.get(seat, first.taken)
            >= self._batches(self._first_share(seat, first.seats), first.batch)
            for seat in range(first.seats)
        )

    def _share(self, left: int, seat: int) -> int:
        """In samples. Shares are evened out only where they would differ by a batch that has no filler."""
        seats = self.source.seats
        least, most = left // seats, -(-left // seats)
        if self.evenly and self._batches(least, self.batch) != self._batches(most, self.batch):
            return least if self.whole_batches or getattr(self.sampler, "drop_last", False) else most
        return len(range(seat, left, seats))


class _StandIn:
    """A loader whose workers persist may keep it, so afterwards it is as the sampler."""

    def __init__(self, dealer: Dealer, deal: Deal) -> None:
        self._dealer = dealer
        self.deal: Deal | None = deal

    @property
    def epoch(self) -> int:
        return int(self._dealer.sampler.epoch)

    def set_epoch(self, epoch: int) -> None:
        self._dealer.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._dealer.sampler)

    def __iter__(self) -> Iterator[int]:
        return self._dealer.indices(self.deal) if self.deal else iter(self._dealer.sampler)


def dealer_in(iterable: Any, *, evenly: bool) -> Dealer | None:
    """None unless each part on the way to the sampler is known to pass its indices on as they come."""
    path: list[tuple[Any, str]] = []
    part, batcher = iterable, None
    while True:
        passes = getattr(type(part), "__iter__", None)
        if _loaders.is_bar(part):
            name = "iterable"
        elif passes is DataLoader.__iter__ or _loaders.is_ours(part):
            if isinstance(part.dataset, IterableDataset):
                return None
            name = "sampler" if part.batch_sampler is None else "batch_sampler"
        elif passes is BatchSampler.__iter__ and batcher is None:
            name, batcher = "sampler", part
        elif passes in (Sampler.__iter__, DistributedSampler.__iter__):
            batch, whole = (batcher.batch_size, batcher.drop_last) if batcher is not None else (1, False)
            return Dealer(path, part, batch, whole, evenly)
        else:
            return None
        path.append((part, name))
        part = getattr(part, name)


def batch_size_of(iterable: Any) -> int:
    """0 if it is not known."""
    for part in parts_of(iterable):
        if isinstance(part, DataLoader | BatchSampler) and isinstance(part.batch_size, int):
            return part.batch_size
    return 0


def deal_for(
    loop: Loop, iterable: Any, length: int, found: Deal | None, *, ranks: int, evenly: bool
) -> tuple[Deal, str]:
    """The loop's deal, given the one `found` in a checkpoint, and what the user must be warned of."""
    dealer = dealer_in(iterable, evenly=evenly)
    undealt = Source(length, _first_count(iterable), seats=ranks, batch=batch_size_of(iterable))
    source = dealer.source if dealer else undealt
    if found is None or found.loop != loop or not found.has_moved:
        return Deal(loop, source), ""
    old = found.source
    if not found.pending and (not found.earlier or (old and old.order == source.order)):
        return found, ""
    if dealer and found.earlier and (old.order == source.order if old else source.seats == ranks):
        deal = dealer.take_up(found)
        return deal, "" if deal.over or all(it.batch for it in found.earlier) else _GUESSED_BATCH
    deal = Deal(loop, source, (), found.skip, found.first_index)
    if source.counts_from is not None and (old is None or old.counts_from == source.counts_from):
        if old is None or old.length == length:
            return deal, ""
        # As `range(samples // ranks)` is, however that was rounded.
        is_a_share = abs(length * ranks - old.length * old.seats) < ranks + old.seats
        if not is_a_share:
            return deal, _OTHER_COUNT.format(old.length, length)
    deal = deal._replace(skip=_same_fraction(found.skip, old, source, iterable), over=found.over)
    return deal, "" if deal.over else _NO_DEALER


def _first_count(iterable: Any) -> int | None:
    counter = iterable.iterable if _loaders.is_bar(iterable) else iterable
    return counter.start if type(counter) is range and counter.step == 1 else None


def _same_fraction(done: int, old: Source | None, new: Source, iterable: Any) -> int:
    """The batches to leave out. A loader of no length is taken to share one stream among the ranks."""
    if old and old.length > 0 and new.length >= 0:
        return done * new.length // old.length
    if old and any(isinstance(part, DataLoader) for part in parts_of(iterable)):
        before, now = (old.batch, new.batch) if old.batch and new.batch else (1, 1)
        return done * old.seats * before // (new.seats * now)
    return done


def _rest(order: torch.Tensor, earlier: Iterable[Round]) -> torch.Tensor:
    """A padded duplicate lies past the end of its seat's share, and so does not count."""
    for seats, batch, taken, others, gaps in earlier:
        is_left = torch.ones(len(order), dtype=torch.bool, device="cpu")
        for seat in range(seats):
            share = is_left[seat::seats]
            share[: others.get(seat, taken) * batch] = False
            for number in gaps.get(seat, ()):
                share[number * batch : (number + 1) * batch] = True
        order = order[is_left]
    return order


_GUESSED_BATCH = (
    "the checkpoint does not say how large its batches were. The rest of this epoch is dealt again as if "
    "they were as now; if they were not, it repeats or misses samples"
)
_OTHER_COUNT = "the loop's range had {} steps with the other number of ranks, and has {} now"
_NO_DEALER = (
    "the rest of this loop's data cannot be dealt to another number of ranks or batch size, so it may repeat "
    "or miss samples. That needs an instep.Sampler or a stock DistributedSampler, with the same dataset and "
    "seed as before, under torch's DataLoader or instep.DataLoader"
)
