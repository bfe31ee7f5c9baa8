"""For the same seed, the loader gives what torch's gives."""

import copy
import pickle
import random
import threading
import time

import numpy
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import instep

from . import samples
from .samples import assert_same, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Eager(data.Sampler):
    """It draws in `iter`, which torch calls twice where there are workers."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(numpy.random.permutation(self.length))


class Ragged(Eager):
    def __iter__(self):
        for start in range(0, self.length, 4):
            yield list(range(start, start + 1 + int(torch.randint(3, ()))))


def padded(batch):
    return torch.nn.utils.rnn.pad_sequence([it["tokens"] for it in batch]), [it["array"] for it in batch]


def with_worker(batch):
    info = data.get_worker_info()
    facts = info and (info.id, info.num_workers, info.seed, getattr(info.dataset, "greeting", None))
    return data.default_collate(batch), facts


def greet(number):
    data.get_worker_info().dataset.greeting = number, samples.noise()


def arguments(seed):
    choose = random.Random(seed).choice
    length, shape = choose([0, 1, 9, 20, 23]), choose(list(samples.SHAPES))
    kind = choose([samples.Indexed, samples.Indexed, samples.AtOnce, samples.Stream])
    options = {"dataset": kind(length, shape), "num_workers": choose([0, 1, 2, 3])}
    options["generator"] = generator = choose([None, torch.Generator().manual_seed(seed)])
    options["batch_size"] = choose([None, 1, 4, 5])
    if options["batch_size"]:
        options["drop_last"] = choose([False, True])
    if kind is not samples.Stream and length:
        options |= choose(
            [
                {},
                {"shuffle": True},
                {"sampler": Eager(length)},
                {"sampler": data.WeightedRandomSampler(range(1, length + 1), 11, generator=generator)},
                {"sampler": data.DistributedSampler(range(length), 2, 1)},
                {"batch_sampler": Ragged(length), "batch_size": 1, "drop_last": False},
            ]
        )
    if options["batch_size"]:
        options["collate_fn"] = padded if shape == "varying" else choose([None, with_worker, list])
    if options["num_workers"]:
        options["persistent_workers"] = choose([False, True])
        options["prefetch_factor"] = choose([None, 1, 3])
        options["worker_init_fn"] = choose([None, greet])
        options["timeout"] = choose([0, 60])
    return options


def epochs_of(kind, options, count=2):
    seed_all(7)
    loader = kind(**options)
    return [(list(loader), torch.rand(1)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(80))
def test_batches_and_the_random_state_are_torchs(seed):
    assert_same(epochs_of(instep.DataLoader, arguments(seed)), epochs_of(data.DataLoader, arguments(seed)))


@pytest.mark.parametrize(
    ("dataset", "workers"), [(samples.Augmented(9), 0), (samples.Stream(12, noisy=True), 2)]
)
def test_augmentation_is_torchs_where_exactness_allows_it(dataset, workers):
    options = {"dataset": dataset, "batch_size": 2, "num_workers": workers}
    assert_same(epochs_of(instep.DataLoader, options), epochs_of(data.DataLoader, options))


@pytest.mark.parametrize("persistent", [False, True])
def test_no_two_batches_or_epochs_draw_the_same_numbers(persistent):
    options = {"dataset": samples.Augmented(8), "num_workers": 2, "persistent_workers": persistent}
    drawn = [
        it.item() for batches, _ in epochs_of(instep.DataLoader, options, 3) for b in batches for it in b[1:]
    ]
    assert len(set(drawn)) == 3 * 8 * 3


def test_seeds_that_worker_init_fn_sets_decide_the_augmentation():
    def drawn(seed):
        options = {"num_workers": 1, "worker_init_fn": lambda _: numpy.random.seed(seed)}
        return epochs_of(instep.DataLoader, options | {"dataset": samples.Augmented(2)}, 1)[0][0][1]

    first, again, other = drawn(1), drawn(1), drawn(2)
    assert first == again and first[:3] == other[:3] and first[3] != other[3]


class Image(torch.Tensor):
    pass


def unusual(_):
    base = torch.arange(24.0).view(1, 2, 3, 4)
    tagged, frozen = torch.ones(2), numpy.arange(6).reshape(2, 3)
    tagged.tag, frozen.flags.writeable = "kept", False
    stacked = data.default_collate([base, base])
    return {
        "last": base.contiguous(memory_format=torch.channels_last),
        "views": [base[0, 1, :, ::2], base.expand(2, -1, -1, -1), stacked[0], stacked[1], stacked, stacked],
        "others": [base.to_sparse(), torch.ones(2, requires_grad=True), torch.nn.Parameter(base), tagged],
        "subclass": data.default_collate([base.as_subclass(Image)] * 2),
        "arrays": [frozen, frozen.T, numpy.array(["a", None], object), numpy.arange(9)[::2], numpy.empty(0)],
    }


def test_unusual_tensors_and_arrays_arrive_whole():
    [batch] = instep.DataLoader([0], num_workers=1, collate_fn=unusual)
    expected = unusual(None)
    expected["arrays"][:2] = [it.copy() for it in expected["arrays"][:2]]
    assert_same(batch, expected)
    assert batch["last"].is_contiguous(memory_format=torch.channels_last)
    assert batch["others"][3].tag == "kept" and batch["views"][4] is batch["views"][5]


@pytest.mark.parametrize("workers", [0, 2])
def test_data_pipes_are_shuffled_and_sharded_as_by_torch(workers):
    def options():
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
        return {"dataset": pipe, "batch_size": 3, "num_workers": workers, "persistent_workers": workers > 0}

    assert_same(epochs_of(instep.DataLoader, options()), epochs_of(data.DataLoader, options()))


def test_out_of_order_a_slow_batch_holds_up_no_other(tmp_path):
    class Slow(samples.Indexed):
        def __getitem__(self, index):
            while index == 0 and not (tmp_path / "go").exists():
                time.sleep(0.01)
            return index

    batches = iter(instep.DataLoader(Slow(20), None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(18)]
    (tmp_path / "go").touch()
    assert (early, list(batches)) == ([1, *range(3, 20)], [0, 2])


def test_persistent_workers_stay_and_forget_a_pass_that_was_left():
    loader = instep.DataLoader(range(12), 2, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    pids = [batches._processes.pid(number) for number in range(2)]
    assert next(batches).tolist() == [0, 1]
    assert torch.cat(list(loader)).tolist() == list(range(12))
    assert [loader._iterator._processes.pid(number) for number in range(2)] == pids


def test_each_epochs_workers_see_the_dataset_as_it_is_then():
    dataset = [1, 2]
    loader = instep.DataLoader(dataset, None, num_workers=1)
    first = list(loader)
    dataset[0] = 3
    assert (first, list(loader), list(zip(loader, loader, strict=True))) == ([1, 2], [3, 2], [(3, 3), (2, 2)])


def test_it_is_a_loader_that_can_be_copied_and_pickled():
    loader = instep.DataLoader(range(5), 2, num_workers=1, persistent_workers=True, on_error="skip")
    assert isinstance(loader, data.DataLoader) and len(loader) == len(iter(loader)) == 3
    for other in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert other.on_error == "skip" and torch.cat(list(other)).tolist() == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "ignore"}, "on_error must be"),
        ({"timeout": 1}, "timeout needs workers"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        iter(instep.DataLoader(range(3), **options))


def test_iterable_that_outruns_its_len_gets_a_warning():
    class Short(samples.Stream):
        def __len__(self):
            return 2

    loader = instep.DataLoader(Short(3))
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        list(loader)


def test_profiler_shows_the_wait_for_a_batch():
    with torch.autograd.profiler.profile() as profile:
        list(instep.DataLoader(range(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events)


class Pinnable:
    def __init__(self, batch):
        self.batch, self.pinned_by = batch, None

    def pin_memory(self):
        self.pinned_by = threading.current_thread().name
        return self


@pytest.mark.parametrize(("workers", "thread"), [(0, "MainThread"), (2, "instep-pin_0")])
def test_batches_are_pinned_where_there_is_an_accelerator(monkeypatch, workers, thread):
    for name, value in {"is_available": True, "current_device_index": 0, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value: value)
    loader = instep.DataLoader(range(9), num_workers=workers, collate_fn=Pinnable, pin_memory=True)
    assert [(it.batch, it.pinned_by) for it in loader] == [([index], thread) for index in range(9)]


@pytest.mark.filterwarnings("ignore:pin_memory is set")
def test_tensors_are_pinned_if_they_can_be():
    batches = list(instep.DataLoader(torch.arange(8), 2, num_workers=1, pin_memory=True))
    assert torch.cat(batches).tolist() == list(range(8))
    assert {it.is_pinned() for it in batches} == {torch.accelerator.is_available()}
