"""The rest of an epoch is dealt again through any history of world sizes. No process takes part."""

import itertools
import random
from collections import Counter

import pytest
from torch.utils import data

import instep
from instep.resuming import _deal, _dealer
from instep.resuming._deal import Deal, Standing

LOOP = (0, 3, 1)


class History:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.samples = draw.choice([1, 2, 7, draw.randint(10, 200)])
        self.stock, self.shuffle, self.drops_samples, self.drops_batch = (
            draw.random() < 0.5 for _ in range(4)
        )
        self.copies = draw.choice([1, 1, 2]) if self.stock else 1  # ranks that share a seat
        self.done = Counter()
        self.padding = set()
        self.found = None

    def loader(self, seat, seats, batch):
        dataset = range(self.samples)
        if self.stock:
            sampler = data.DistributedSampler(dataset, seats, seat, self.shuffle, 9, self.drops_samples)
        else:
            sampler = instep.Sampler(dataset, shuffle=self.shuffle, seed=9)
            sampler._seat = seat, seats
        sampler.set_epoch(LOOP[1])
        return data.DataLoader(dataset, batch, sampler=sampler, drop_last=self.drops_batch, collate_fn=list)

    def share(self, seat, seats, batch, evenly=False):
        loader = self.loader(seat, seats, batch)
        deal, warning = _dealer.deal_for(
            LOOP, loader, len(loader), self.found, ranks=seats * self.copies, evenly=evenly
        )
        assert not warning
        deal = Deal.from_plain(deal.as_plain())
        if not deal.earlier:
            return deal, list(loader)
        with _dealer.dealer_in(loader, evenly=evenly).standing_in(deal) as dealt:
            batches = [] if deal.over else list(dealt)
        assert len(batches) == deal.source.length - deal.skip <= deal.most
        return deal, batches

    def run(self, *, to_the_end=False):
        """One number of ranks, each of which takes any number of batches, some out of order."""
        draw, standings = self.draw, []
        self.seats, self.batch = draw.randint(1, 6), draw.randint(1, 5)
        usual = draw.randint(0, 4)
        for seat in range(self.seats):
            deal, batches = self.share(seat, self.seats, self.batch)
            taken = len(batches) if to_the_end else min(usual + draw.choice([0, 0, 0, 1, 3]), len(batches))
            gaps = () if to_the_end else tuple(it for it in range(taken) if draw.random() < 0.1)
            for number in set(range(taken)) - set(gaps):
                self.done.update(batches[number])
                if (
                    not deal.earlier
                    and seat + (number * self.batch + len(batches[number]) - 1) * self.seats >= self.samples
                ):
                    self.padding.add((seat, batches[number][-1]))
            standings += [Standing(deal, taken, gaps=gaps)] * self.copies
        self.was_over = all(it.left == 0 for it in standings)
        self.found = _deal.for_other_ranks(LOOP, standings, finished=False)


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_each_sample_comes_once_whatever_the_sizes_and_the_progress(first_seed):
    for seed in range(first_seed, first_seed + 200):
        history = History(seed)
        for _ in range(history.draw.randint(1, 5)):
            history.run()
        history.run(to_the_end=True)
        # Only DistributedSampler repeats any, in the last batches of an epoch that nobody had dealt again.
        once = history.done - Counter(sample for _, sample in history.padding)
        assert set(once.values()) <= {1}, seed
        missing = history.samples - len(history.done)
        drops = history.drops_batch or (history.stock and history.drops_samples)
        assert missing == 0 or (drops and missing < 6 * 5), seed
        if history.found and history.found.earlier[1:] and not history.drops_batch:
            assert missing < 6, seed


def test_sharded_state_gets_equal_numbers_of_batches_at_the_cost_of_under_one_sample_a_rank():
    for seed, seats in itertools.product(range(100), (2, 3, 5)):
        history = History(seed)
        history.drops_batch = history.drops_samples = False
        history.run()
        if history.found is None or history.was_over:
            continue
        shares = [history.share(seat, seats, 2, evenly=True)[1] for seat in range(seats)]
        rest = Counter(sample for share in shares for batch in share for sample in batch)
        assert len(set(map(len, shares))) == 1, seed
        assert rest.keys() | history.done.keys() == set(range(history.samples)), seed
        assert rest.total() - len(rest) < seats, seed
