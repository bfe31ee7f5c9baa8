"""A Job with `instep.DataLoader` ends with the same bits through kills, random augmentation included."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import instep
from loader import samples

from .trainee import differences


class Bar:
    """Stands in for tqdm, which is known by its name."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        yield from self.iterable


class Resuming:
    """Behaves as torchdata's loader: only the first pass after `load_state_dict` goes on from that place,
    and being asked for its state after that draws a random number."""

    def __init__(self, length):
        self.length, self.passes, self.given = length, 0, length
        self.loaded = self.asked = False

    def __iter__(self):
        if not self.loaded or self.given == self.length:
            self.passes, self.given = self.passes + 1, 0
        self.loaded = False
        return self.rest()

    def rest(self):
        while self.given < self.length:
            self.given += 1
            yield torch.tensor([100 * self.passes + self.given]), *torch.rand(3, 1, dtype=torch.float64)

    def state_dict(self):
        if not self.asked:
            torch.rand(1)
        self.asked = True
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes, self.given, self.loaded, self.asked = state["passes"], state["given"], True, False


def torchdata_loader(kind, rank):
    from torchdata.stateful_dataloader import StatefulDataLoader

    length = 18 - 10 * rank
    if "workers" in kind:  # it does not save its workers' random state
        rows = torch.utils.data.TensorDataset(torch.arange(length), *torch.rand(3, length).double())
        return StatefulDataLoader(rows, 2, True, num_workers=1)
    if "sampler" in kind:
        sampler = torch.utils.data.DistributedSampler(data := samples.Augmented(28))
        return StatefulDataLoader(data, 2, sampler=sampler)
    return StatefulDataLoader(samples.Augmented(length), 2, True)


def loader_of(kind, rank):
    if kind.startswith("torchdata"):
        return torchdata_loader(kind, rank)
    if kind == "foreign_in_state":
        return Resuming(9 - 5 * rank)
    if kind == "own_place":
        return torch.utils.data.DataLoader(samples.StatefulStream(12 - 4 * rank, noisy=True), 2)
    if kind == "stateful_in_state":
        return instep.DataLoader(samples.StatefulStream(12 - 4 * rank, noisy=True), 2)
    if kind == "generator_in_state":
        generator = torch.Generator().manual_seed(rank)
        return instep.DataLoader(samples.Augmented(12 - 4 * rank), 2, True, generator=generator)
    if kind == "stateful":
        return instep.DataLoader(samples.StatefulStream(10 + 3 * rank, noisy=True), 2, num_workers=2)
    if kind == "stream":
        return instep.DataLoader(samples.Stream(10, noisy=True), 2, num_workers=2, persistent_workers=True)
    if kind == "sampler":
        return instep.DataLoader(
            data := samples.Augmented(21), 2, sampler=instep.Sampler(data), num_workers=1
        )
    options = {"alone": {}, "persistent": {"num_workers": 1, "persistent_workers": True}}
    return instep.DataLoader(
        samples.Augmented(13 - 4 * rank), 2, True, **options.get(kind, {"num_workers": 1})
    )


def train(rank, kind, kills):
    dist.init_process_group("gloo")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    samples.seed_all(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).double())
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), {"keys": []}
    loader = loader_of(kind, rank)
    state = {"model": model, "optimizer": optimizer, "seen": seen}
    if kind.endswith("in_state") or kind == "own_place":
        state["data"] = loader.dataset if kind == "own_place" else loader
    job = instep.Job(state)

    def reach(*place):
        if kills[attempt : attempt + 1] == [(rank, *place)]:
            os.kill(os.getpid(), signal.SIGKILL)

    for epoch in job.epochs(3):
        reach(epoch, "start")
        for keys, *noise in job.batches(type("tqdm", (Bar,), {})(loader) if kind == "bar" else loader):
            with job.step() as step:
                optimizer.zero_grad()
                reach(epoch, job.batch_index)
                torch.nn.functional.dropout(model(torch.stack(noise, 1))).square().mean().backward()
                seen["keys"] += [] if step.filler else keys.tolist()
                optimizer.step()
            if (kind in ("in_state", "foreign_in_state") or "break" in kind) and job.batch_index == 5:
                break
        reach(epoch, "end")
    return model.state_dict(), seen


def results_through(launch, kind, kills):
    """They must be those of an undisturbed run."""
    calm, disturbed = (launch(train, args=(kind, it)) for it in ([], kills))
    assert calm.results and disturbed.results, (calm.verdict, disturbed.verdict)
    assert differences(disturbed.results, calm.results) == []
    assert len(disturbed.events("restarting")) == len(kills)
    assert not disturbed.events("warning") and not disturbed.events("message")
    return calm.results


@pytest.mark.parametrize("kind", ["alone", "bar", "persistent", "in_state", "sampler", "stream", "stateful"])
def test_kills_change_no_batch(launch, kind):
    kills = [(1, 0, 2), (0, 0, 3), (0, 1, "start"), (1, 1, 5), (0, 1, "end")]
    results = results_through(launch, kind, kills)
    if kind == "sampler":
        assert sorted(key for _, seen in results for key in seen["keys"]) == sorted([*range(21)] * 3)


@pytest.mark.parametrize("kind", ["own_place", "stateful_in_state", "generator_in_state"])
def test_rank_that_has_run_out_does_not_begin_its_next_pass_early(launch, kind):
    kills = [(0, 0, 2), (0, 0, 5), (0, 0, "end"), (1, 1, 4), (1, 1, "end")]
    assert all(seen["keys"] for _, seen in results_through(launch, kind, kills))


def test_another_librarys_loader_begins_a_new_pass_after_a_break_as_it_would_have(launch):
    kills = [(0, 1, "start"), (1, 1, 0), (0, 1, 2), (1, 2, 0)]
    seen = [seen["keys"] for _, seen in results_through(launch, "foreign_in_state", kills)]
    assert seen == [[100 * epoch + key + 1 for epoch in (1, 2, 3) for key in range(n)] for n in (6, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["whole", "break"])
@pytest.mark.parametrize("kind", ["alone", "sampler", "workers"])
def test_kills_change_no_batch_of_torchdatas_loader(launch, kind, ending):
    kills = [(1, 0, 0), (0, 0, 3), (0, 1, "start"), (1, 1, 0), (0, 1, 2), (0, 1, 5), (1, 2, 0)]
    kills += [(0, 2, "end")] if ending == "whole" else []
    assert all(
        seen["keys"] for _, seen in results_through(launch, f"torchdata_{kind}_{ending}_in_state", kills)
    )


def test_script_is_mended_by_skipping_and_goes_on_from_the_bad_batch(launch, tmp_path):
    def body(rank, on_error):
        dist.init_process_group("gloo")
        seen = {"keys": []}
        job = instep.Job({"seen": seen}, checkpoint_dir=tmp_path / "checkpoints")
        loader = instep.DataLoader(samples.Faulty(8, {5}, "raise"), 2, num_workers=1, on_error=on_error)
        for keys in job.batches(loader):
            with job.step():
                seen["keys"] += keys.tolist()
        return job.resumed, seen["keys"]

    assert launch(body, args=("raise",), max_restarts=0).verdict["kind"] == "exception"
    mended = launch(body, args=("skip",))
    assert mended.results == [(True, [0, 1, 2, 3, 4, 6, 7])] * 2
    assert [event["sample"] for event in mended.events("sample_skipped")] == ["sample 5"] * 2
