"""Workers that die, hang or raise."""

import os
import random
import re
import signal
import threading
import time

import pytest
import torch
from torch.utils.data import IterableDataset, Subset

import instep
from instep.loader import _parallel

from . import samples
from .conftest import workers
from .samples import Faulty, assert_same, seed_all

ENDINGS = {
    "segfault": "was killed by SIGSEGV",
    "kill": "was killed by SIGKILL",
    "exit": "exited unexpectedly with status 3",
    "hang": "timed out after 0.5 seconds",
    "stop": "timed out after 0.5 seconds",
}


def loader_of(dataset, how, **options):
    timeout = 0.5 if how in ("hang", "stop") else 0
    return instep.DataLoader(dataset, 3, num_workers=2, timeout=timeout, **options)


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


@pytest.mark.parametrize("how", ENDINGS)
def test_worker_that_fails_once_is_replaced(how, tmp_path, capfd):
    assert flat(loader_of(Faulty(20, {7}, how, tmp_path / "failed"), how)) == list(range(20))
    assert re.search(f"{ENDINGS[how]}.* at sample 7.*a new worker", capfd.readouterr().err)


@pytest.mark.parametrize("how", ENDINGS)
def test_sample_that_ends_every_worker_is_named_with_the_stack(how):
    batches = iter(loader_of(Faulty(12, {7}, how), how))
    assert flat([next(batches), next(batches)]) == list(range(6))
    stack = r"in __getitem__\n +misbehave\(self.how\).*in misbehave"
    with pytest.raises(RuntimeError, match=rf"(?s){ENDINGS[how]}.* at sample 7\..*{stack}"):
        next(batches)
    assert flat(batches) == [9, 10, 11]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("how", ["raise", "segfault", "kill", "hang"])
def test_bad_samples_are_skipped_and_logged(how, at_once, capfd):
    bad = {4} if how == "hang" else {0, 4, 6, 7, 8}
    dataset = samples.Batched(Faulty(11, bad, how)) if at_once else Faulty(11, bad, how)
    batches = list(loader_of(dataset, how, on_error="skip"))
    assert flat(batches) == [index for index in range(11) if index not in bad] and all(map(len, batches))
    logged = re.findall(r"left out sample (\d+): .*samples.py:\d+", capfd.readouterr().err)
    assert logged == [str(index) for index in sorted(bad)]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("count", [0, 2])
def test_exception_keeps_its_type_and_names_the_sample(count, at_once):
    dataset = samples.Batched(Faulty(9, {4}, "raise")) if at_once else Faulty(9, {4}, "raise")
    batches = iter(instep.DataLoader(dataset, 3, num_workers=count))
    next(batches)
    with pytest.raises(KeyError, match=r"at sample 4\b") as caught:
        next(batches)
    assert count == 0 or "in misbehave" in str(caught.value)
    assert flat(batches) == [6, 7, 8]


@pytest.mark.parametrize("count", [0, 1])
def test_errors_that_do_not_come_again_are_skipped_too(count, tmp_path, capfd):
    class Together(samples.Batched):
        def __getitems__(self, indices):
            return samples.misbehave("raise") if indices == [2, 3] else indices

    def given(dataset):
        return flat(instep.DataLoader(dataset, 2, num_workers=count, on_error="skip"))

    assert given(Subset(Faulty(4, {1}, "raise", tmp_path / "a"), range(4))) == [0, 2, 3]
    assert given(Subset(samples.Batched(Faulty(4, {1}, "raise", tmp_path / "b")), range(4))) == [0, 1, 2, 3]
    assert given(Together(range(5))) == [0, 1, 4]
    assert re.findall("left out (.*?):", capfd.readouterr().err) == ["sample 1", "samples [2, 3]"]


def test_sample_is_not_blamed_for_the_time_of_those_before_it():
    class Slow(samples.Indexed):
        def __getitem__(self, index):
            return time.sleep(0.15) or index

    assert flat(instep.DataLoader(Slow(8), 8, num_workers=1, timeout=0.8, on_error="skip")) == list(range(8))


def test_only_failures_in_a_row_count_against_a_large_batch(capfd):
    class Mapped(IterableDataset):
        def __iter__(self):
            return map(Faulty(0, range(0, 2200, 2), "raise").__getitem__, range(2200))

    assert flat(instep.DataLoader(Mapped(), 2000, on_error="skip")) == list(range(1, 2200, 2))


def test_samplers_error_costs_no_batch():
    def indices():
        yield from range(5)
        raise OSError("planted")

    given = []
    loader = instep.DataLoader(range(9), None, sampler=indices(), num_workers=1)
    with pytest.raises(OSError, match="planted"):
        given += loader
    mended = instep.DataLoader(range(9), None, sampler=range(9), num_workers=1)
    mended.load_state_dict(loader.state_dict())
    assert given + list(mended) == list(range(9))


def test_without_workers_a_sample_is_skipped_too(capfd):
    assert list(instep.DataLoader(Faulty(3, {1}, "raise"), None, on_error="skip")) == [0, 2]
    assert "left out sample 1: KeyError: 'planted'" in capfd.readouterr().err


def test_dataset_that_always_fails_is_not_skipped_for_ever(capfd):
    with pytest.raises(RuntimeError, match="the last 1000 samples have all failed"):
        list(instep.DataLoader(Faulty(5000, range(5000), "raise"), 100, on_error="skip"))


def test_errors_outside_samples_are_never_skipped():
    def attempt(dataset, **options):
        return list(instep.DataLoader(dataset, 2, num_workers=1, on_error="skip", **options))

    class Local(Exception):
        pass

    def refuse(_):
        raise Local("of a class that cannot be pickled")

    with pytest.raises(RuntimeError, match=r"the collation of samples \[0, 1\]"):
        attempt([torch.ones(1), torch.ones(2)])
    with pytest.raises(TypeError, match="cannot pickle"):
        attempt([0], collate_fn=lambda _: threading.Lock())
    with pytest.raises(RuntimeError, match=r"(?s)at its start.*cannot be pickled"):
        attempt([0], worker_init_fn=refuse)
    with pytest.raises(RuntimeError, match=r"status 3 at its start\. This batch has ended 4 workers"):
        attempt([0], worker_init_fn=lambda _: os._exit(3))


def test_iterable_skips_only_what_it_can_go_on_from(capfd):
    class Mapped(IterableDataset):
        def __iter__(self):
            return map(Faulty(0, {2}, "raise").__getitem__, range(5))

    class Generated(Mapped):
        def __iter__(self):
            yield from super().__iter__()

    class Killing(IterableDataset):
        def __iter__(self):
            return map(Faulty(0, {2}, "segfault").__getitem__, range(5))

    assert flat(instep.DataLoader(Mapped(), 2, num_workers=1, on_error="skip")) == [0, 1, 3, 4]
    assert "left out item 2 of its iterable dataset" in capfd.readouterr().err
    with pytest.raises(KeyError, match=r"(?s)at item 2.*cannot be skipped"):
        list(instep.DataLoader(Generated(), 2, num_workers=1, on_error="skip"))
    with pytest.raises(RuntimeError, match="SIGSEGV at item 2"):
        list(instep.DataLoader(Killing(), 2, num_workers=1, on_error="skip"))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "dataset",
    [
        samples.Augmented(60),
        samples.Batched(samples.Augmented(60)),
        samples.Counting(60),
        samples.Stream(33, noisy=True),
        samples.StatefulStream(33, noisy=True),
        samples.StreamOfStatefulIterators(33, noisy=True),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_workers_killed_at_random_change_no_batch(dataset, persistent, capfd):
    def epochs(chance):
        seed_all(3)
        shuffle = not isinstance(dataset, IterableDataset)
        loader = instep.DataLoader(dataset, 2, shuffle, num_workers=2, persistent_workers=persistent)
        luck = random.Random(5)
        for _ in range(2):
            for batch in loader:
                yield batch
                if luck.random() < chance and (alive := workers()):
                    luck.choice(sorted(alive, key=str)).kill()

    assert_same(list(epochs(0.2)), list(epochs(0)))
    assert "killed by SIGKILL" in capfd.readouterr().err


def test_out_of_order_a_dead_worker_is_replaced_while_the_others_deliver(tmp_path):
    dataset = Faulty(10**9, {0}, "kill", tmp_path / "failed")
    assert 0 in instep.DataLoader(dataset, None, num_workers=2, in_order=False)


def test_ctrl_c_is_left_to_the_rank(capfd):
    batches = iter(instep.DataLoader(range(20), None, num_workers=1))
    next(batches)
    os.kill(workers()[0].pid, signal.SIGINT)
    assert list(batches) == list(range(1, 20)) and not capfd.readouterr().err


def test_long_wait_is_explained_without_a_timeout(monkeypatch, tmp_path, capfd):
    said = []

    def tell(event, text, **_):
        said.append(text)
        if event == "data_wait" and "sample 1" in text:
            workers()[0].kill()

    monkeypatch.setattr(_parallel, "FIRST_NOTICE_SECONDS", 0.2)
    monkeypatch.setattr(_parallel, "tell", tell)
    assert list(instep.DataLoader(Faulty(2, {1}, "hang", tmp_path / "hung"), None, num_workers=1)) == [0, 1]
    assert re.search(
        r"has waited .* for worker 0 .* at sample 1 \(in misbehave at .*samples.py", "".join(said)
    )
