"""`state_dict` and `load_state_dict`, of the loader and of `instep.Sampler`."""

import contextlib
import io
import itertools
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import instep

from . import samples
from .samples import assert_same, seed_all
from .test_like_torch import Eager, Ragged, greet

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def arguments(seed):
    choose = random.Random(seed).choice
    streams = [samples.Stream, samples.StatefulStream, samples.StreamOfStatefulIterators]
    streams.append(samples.StreamThatResumesOnce)
    dataset = choose(
        [samples.Augmented(21)] * 3 + [samples.Counting(21)] + [it(12, noisy=True) for it in streams]
    )
    options = {"dataset": dataset, "batch_size": choose([None, 2, 3, 5]), "num_workers": choose([0, 1, 2, 3])}
    if not isinstance(dataset, data.IterableDataset):
        generator = torch.Generator().manual_seed(seed)
        options |= choose(
            [
                {"shuffle": True},
                {"sampler": data.RandomSampler(dataset, True, 40, generator)},
                {"shuffle": True, "generator": generator},
                {"sampler": Eager(21)},
                {"sampler": instep.Sampler(dataset)},
                {"sampler": data.DistributedSampler(dataset, 1, 0)},
            ]
        )
    if options["num_workers"]:
        options |= {"persistent_workers": choose([False, True]), "worker_init_fn": choose([None, greet])}
    return options


def train(loader, first_epoch=0):
    """Yields at every place where a program could save: after a batch, or between epochs."""
    for epoch in range(first_epoch, 3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch
        yield epoch + 1, None


@pytest.mark.parametrize("seed", range(50))
def test_loader_goes_on_exactly_from_any_place(seed):
    seed_all(seed)
    loader = instep.DataLoader(**arguments(seed))
    places = [(epoch, batch, loader.state_dict()) for epoch, batch in train(loader)]
    between = next(at for at, (_, batch, _) in enumerate(places) if batch is None)
    luck = random.Random(seed)
    for at in (luck.randrange(len(places)), luck.choice([between - 1, between])):
        seed_all(1000)
        loader = instep.DataLoader(**arguments(seed))
        loader.load_state_dict(through_a_file(places[at][2]))
        loader.load_state_dict(loader.state_dict())
        rest = train(loader, places[at][0])
        # A resumed pass can be saved in its turn.
        given = list(itertools.islice(rest, 1))
        state = loader.state_dict()
        loader = instep.DataLoader(**arguments(seed))
        loader.load_state_dict(state)
        given += train(loader, given[0][0]) if given else []
        assert_same(given, [place[:2] for place in places[at + 1 :]])


class CountsItsPasses(Eager):
    epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(self.length), self.length)
        self.epoch += 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["generator", "counting", "stream"])
def test_next_epoch_follows_from_every_place_near_the_end(kind, workers):
    def loader():
        if kind == "stream":
            dataset = samples.StreamThatResumesOnce(6)
            return instep.DataLoader(dataset, 2, num_workers=workers, persistent_workers=workers > 0)
        shuffled = data.RandomSampler(range(6), generator=torch.Generator())
        sampler = shuffled if kind == "generator" else CountsItsPasses(6)
        return instep.DataLoader(range(6), 2, sampler=sampler, num_workers=workers)

    first = loader()
    places = [(epoch, batch, first.state_dict()) for epoch, batch in train(first)]
    for at in range(4, 8):
        second = loader()
        second.load_state_dict(places[at][2])
        assert_same(list(train(second, places[at][0])), [place[:2] for place in places[at + 1 :]])


@pytest.mark.parametrize("kind", [samples.Stream, samples.StatefulStream])
@pytest.mark.parametrize("workers", [0, 1])
def test_items_of_a_batch_that_raised_are_not_lost(kind, workers, monkeypatch):
    loader = instep.DataLoader(kind(6), 2, num_workers=workers)
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setitem(samples.SHAPES, "number", lambda key: samples.misbehave("raise") if key == 3 else key)
        list(loader)
    mended = instep.DataLoader(kind(6), 2, num_workers=workers)
    mended.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in mended] == [[2, 3], [4, 5]]


def test_break_closes_the_datasets_generator_and_keeps_the_place():
    class Closing(samples.StatefulStream):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                self.done = -1

    loader = instep.DataLoader(Closing(4), 2)
    next(iter(loader))
    assert loader.dataset.done == -1
    loader.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in loader] == [[2, 3]]


def test_loader_with_its_own_generator_leaves_the_global_one_alone():
    def loader():
        return instep.DataLoader(samples.Augmented(6), 2, True, num_workers=1, generator=torch.Generator())

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    state, before = first.state_dict(), torch.manual_seed(9).get_state()
    second.load_state_dict(state)
    assert_same([list(second), list(second)], [list(batches), list(first)])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", [samples.Indexed, samples.StatefulStream, samples.StreamOfStatefulIterators])
@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_done_is_not_loaded_again(kind, workers, monkeypatch):
    loader = instep.DataLoader(kind(10), 2, num_workers=workers)
    assert len(list(itertools.islice(loader, 3))) == 3
    again = instep.DataLoader(kind(10), 2, num_workers=workers)
    again.load_state_dict(loader.state_dict())
    monkeypatch.setitem(samples.SHAPES, "number", lambda key: key if key >= 6 else samples.misbehave("raise"))
    assert [batch.tolist() for batch in again] == [[6, 7], [8, 9]]


def test_indexed_state_fits_any_number_of_workers():
    loader = instep.DataLoader(samples.Augmented(20), 2, shuffle=True, num_workers=2)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), list(batches)
    for workers in (0, 3):
        loader = instep.DataLoader(samples.Augmented(20), 2, shuffle=True, num_workers=workers)
        loader.load_state_dict(state)
        # Without workers the augmentation comes from the process's own generators.
        columns = 4 if workers else 1
        assert_same([batch[:columns] for batch in loader], [batch[:columns] for batch in rest])


def test_out_of_order_each_batch_comes_once():
    class Uneven(samples.Indexed):
        def __getitem__(self, index):
            return samples.misbehave("hang") if index == 0 and hangs else index

    hangs = True
    loader = instep.DataLoader(Uneven(12), None, num_workers=2, in_order=False)
    given = list(itertools.islice(loader, 5))
    hangs = False
    loader.load_state_dict(loader.state_dict())
    assert 0 not in given and sorted(given + list(loader)) == list(range(12))


@pytest.mark.parametrize("workers", [0, 1])
def test_batch_that_raised_is_made_by_the_mended_program(workers):
    loader = instep.DataLoader(samples.Faulty(6, {3}, "raise"), 2, num_workers=workers)
    with pytest.raises(KeyError):
        list(loader)
    mended = instep.DataLoader(samples.Indexed(6), 2, num_workers=workers)
    mended.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in mended] == [[2, 3], [4, 5]]


def test_sampler_that_draws_as_training_goes_keeps_the_batches_in_flight():
    def rest(batches):
        return [(batch.tolist(), torch.rand(1).item()) for batch in batches]

    loader = instep.DataLoader(range(60), batch_sampler=Ragged(56), num_workers=2)
    batches = iter(loader)
    rest(itertools.islice(batches, 5))
    state, expected = loader.state_dict(), rest(batches)
    loader.load_state_dict(state)
    assert rest(loader) == expected


def test_sampler_that_cannot_be_repeated_gets_a_warning(capfd):
    class Unseeded(Eager):
        def __iter__(self):
            return iter(numpy.random.default_rng().permutation(self.length))

    loader = instep.DataLoader(range(1000), 10, sampler=Unseeded(1000))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    assert "may repeat or miss samples" in capfd.readouterr().err


def test_iterable_that_has_shrunk_is_refused():
    loader = instep.DataLoader(samples.Stream(9), 2)
    list(itertools.islice(loader, 3))
    shrunk = instep.DataLoader(samples.Stream(3), 2)
    shrunk.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="gave 3 samples when it was read again, where it had given 6"):
        list(shrunk)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"batch_size": 3}, "batch_size is 3, but 2 in the state"),
        (range(8), {}, "dataset's length is 8, but 9"),
        (range(9), {"generator": torch.Generator()}, "has 1 generators, but 0"),
        (samples.Stream(9), {"num_workers": 1}, "num_workers is 1, but 0"),
    ],
)
def test_state_that_does_not_fit_is_refused(dataset, options, message):
    saved = instep.DataLoader(dataset if isinstance(dataset, samples.Stream) else range(9), 2)
    next(iter(saved))
    loader = instep.DataLoader(dataset, **{"batch_size": 2} | options)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved.state_dict())
    for foreign, why in (
        ({}, "not the state_dict"),
        ([], "not the state_dict"),
        ({"instep_loader": 2}, "upgrade"),
    ):
        with pytest.raises(ValueError, match=why):
            loader.load_state_dict(foreign)
    assert next(iter(loader))[0] == 0


@contextlib.contextmanager
def seat(rank, ranks):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"is_initialized": True, "get_rank": rank, "get_world_size": ranks}.items():
            patch.setattr(dist, name, lambda value=value: value)
        yield


def test_sampler_is_distributed_sampler_without_the_padding():
    for epoch, rank in itertools.product(range(2), range(3)):
        with seat(rank, 3):
            ours, theirs = instep.Sampler(range(10), seed=4), data.DistributedSampler(range(10), seed=4)
        ours.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert list(ours) == list(theirs)[: len(ours)] and len(ours) == (4 if rank == 0 else 3)
    assert list(instep.Sampler(range(3), shuffle=False)) == [0, 1, 2]


@pytest.mark.parametrize("through_loader", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_each_sample_is_dealt_once_while_the_number_of_ranks_changes(seed, through_loader):
    luck = random.Random(seed)
    dataset, in_step = range(luck.randrange(60)), luck.choice([False, True])
    dealt, states = [], None
    for last, ranks in zip([False, False, False, True], luck.sample(range(1, 6), 4), strict=True):
        steps, saved = luck.randrange(3), []
        for rank in range(ranks):
            with seat(rank, ranks):
                sampler = source = instep.Sampler(dataset, seed=seed)
                if through_loader:
                    source = instep.DataLoader(dataset, 2, sampler=sampler, num_workers=int(seed < 3))
                if states:
                    source.load_state_dict(through_a_file(states[0] if in_step else states))
                sampler.set_epoch(5)
                count = None if last else 1 + (steps if in_step else luck.randrange(3))
                given = list(itertools.islice(source, count))
                dealt += [int(it) for batch in given for it in (batch if through_loader else [batch])]
                saved.append(source.state_dict())
        states = saved
        if len(dealt) == len(dataset):
            break
    assert sorted(dealt) == list(dataset)
    sampler.set_epoch(6)
    assert len(list(sampler)) == len(sampler) == len(dataset) // ranks


@pytest.mark.parametrize("reason", ["another seed", "place in its dataset"])
def test_state_that_would_give_another_ranks_data_is_refused(reason):
    def loader(rank):
        if reason == "another seed":
            return instep.DataLoader(range(9), 2, True, generator=torch.Generator().manual_seed(rank))
        return instep.DataLoader(samples.StatefulStream(9), 2)

    with seat(0, 2):
        next(iter(first := loader(0)))
        state = first.state_dict()
    with seat(1, 2), pytest.raises(ValueError, match=f"rank 0's, and .*{reason}"):
        loader(1).load_state_dict(state)


def test_first_ranks_state_serves_the_others_and_only_our_sampler_changes_their_number():
    def loader():
        return instep.DataLoader(range(20), 2, sampler=data.DistributedSampler(range(20)), num_workers=1)

    with seat(0, 2):
        first = loader()
        next(iter(first))
        state = first.state_dict()
    with seat(1, 2):
        second = loader()
        second.load_state_dict(state)
        assert_same(list(second), list(loader())[1:])
    with seat(1, 3), pytest.raises(ValueError, match=r"with 2 ranks, and there are 3. Only instep\.Sampler"):
        loader().load_state_dict(state)
