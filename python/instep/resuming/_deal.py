"""How a loop's data is shared among the ranks, and how much of it other numbers of ranks have used."""

from collections import Counter
from typing import Any, NamedTuple

# Loops outside epochs so far, this one included; the epoch, or -1; and loops in that epoch so far.
Loop = tuple[int, int, int]


class Source(NamedTuple):
    """What a rank's iterable is, as far as another number of ranks must know."""

    length: int = -1  # in batches, if it has one
    counts_from: int | None = None  # a range that only counts steps
    order: tuple[int, bool, int] | None = None  # a sampler's length, shuffle and seed
    seat: int = 0  # the sampler's rank, which the ranks of a tensor-parallel group share
    seats: int = 1
    batch: int = 0  # samples in each, if known


class Round(NamedTuple):
    """The batches that one number of ranks took of what was left. Most seats take equally many."""

    seats: int
    batch: int
    taken: int
    others: dict[int, int]
    gaps: dict[int, list[int]]  # batches that later ones had overtaken


class Standing(NamedTuple):
    """A rank in its loop."""

    deal: "Deal | None"  # early checkpoints have none
    taken: int
    batch_index: int = 0
    ran_out: bool = False
    gaps: tuple[int, ...] = ()
    batch: int = 0  # where the loader's own state says

    @property
    def done(self) -> int:
        return self.taken - len(self.gaps) + (self.deal.skip if self.deal else 0)

    @property
    def left(self) -> int | None:
        if self.ran_out and not self.gaps:
            return 0
        source = self.deal and self.deal.source
        return max(source.length - self.done, 0) if source and source.length >= 0 else None


class Deal(NamedTuple):
    """A rank's place counts from here."""

    loop: Loop
    source: Source | None
    earlier: tuple[Round, ...] = ()  # if the sampler's rest is dealt again
    skip: int = 0  # the loop has this many batches fewer than its source
    first_index: int = 0
    most: int = 0  # the batches of the longest share of that rest
    over: bool = False
    pending: bool = False  # no iterable has been met since the change, so `source` and `skip` are the old

    @property
    def has_moved(self) -> bool:
        return bool(self.earlier or self.skip or self.over or self.pending)

    def as_plain(self) -> dict[str, Any]:
        source = self.source and self.source._asdict()
        return self._asdict() | {"source": source, "earlier": [it._asdict() for it in self.earlier]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Deal":
        source = plain["source"] and Source(*map(plain["source"].get, Source._fields))
        earlier = tuple(Round(*map(it.get, Round._fields)) for it in plain["earlier"])
        return cls(*(plain[it] for it in cls._fields))._replace(source=source, earlier=earlier)


def for_other_ranks(loop: Loop, ranks: list[Standing], *, finished: bool) -> Deal | None:
    """What every rank of another world starts from. None if the loop has not begun."""
    for rank in ranks:
        if rank.deal and rank.deal.pending:
            return rank.deal
    if not any(it.taken or it.ran_out or (it.deal and it.deal.has_moved) for it in ranks):
        return None
    # The rank with the most to do decides how long the loop lasts.
    behind = min(ranks, key=lambda it: (it.left == 0, -(it.left or 0), it.done))
    over = finished or all(it.left == 0 or (it.deal and it.deal.over) for it in ranks)
    sources = [it.deal.source for it in ranks if it.deal and it.deal.source]
    source, earlier = None, behind.deal.earlier if behind.deal else ()
    if behind.deal and behind.deal.source and len(sources) == len(ranks):
        source = behind.deal.source
        if any(it.counts_from != source.counts_from for it in sources):
            source = source._replace(counts_from=None)
        alike = {(it.order, it.seats, it.batch) for it in sources}
        if source.order is None or len(alike) > 1 or (behind.deal.skip and not earlier):
            source, earlier = source._replace(order=None), ()
        else:
            earlier += (_round_of(ranks, [it.seat for it in sources], source.seats, source.batch),)
    else:
        earlier += (_round_of(ranks, list(range(len(ranks))), len(ranks), max(it.batch for it in ranks)),)
    first_index = min(it.batch_index for it in ranks)
    return Deal(loop, source, earlier, behind.done, first_index, over=over, pending=True)


def _round_of(ranks: list[Standing], seat_of: list[int], seats: int, batch: int) -> Round:
    taken, gaps = [0] * seats, {}
    for seat, rank in sorted(zip(seat_of, ranks, strict=True), key=lambda pair: pair[1].done):
        taken[seat], gaps[seat] = rank.taken, list(rank.gaps)
    usual = Counter(taken).most_common(1)[0][0]
    others = {seat: count for seat, count in enumerate(taken) if count != usual}
    return Round(seats, batch, usual, others, {seat: its for seat, its in gaps.items() if its})
