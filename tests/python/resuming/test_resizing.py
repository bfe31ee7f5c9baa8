"""A Job goes on with another number of ranks. Many Jobs share each launch."""

import random
from collections import Counter

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import instep

from .reader import Reader

WORKERS = {"num_workers": 2}
READERS = [
    Reader(),
    Reader(stock_sampler=True, shuffle=False, epochs=None),
    Reader(stock_sampler=True, samples=48, options=WORKERS | {"persistent_workers": True}),
    Reader(stock_loader=False, options=WORKERS, broken=tuple(range(12)), shuffle=False, in_state="loader"),
    Reader(stock_loader=False, stock_sampler=True, samples=48, accumulate=2, bad=(3, 17, 30), bar=True),
    Reader(options={"drop_last": True}, samples=71, bad=(5, 6, 40), in_state="sampler"),
    Reader(samples=13, batch=2, epochs=3, bad=(1, 2)),
]


def any_reader(draw):
    samples, stock_loader = draw.randint(1, 70), draw.random() < 0.5
    options = {"drop_last": draw.random() < 0.2} | draw.choice([{}, {}, {}, WORKERS])
    if "num_workers" in options:
        options |= {
            "persistent_workers": draw.random() < 0.5,
            "in_order": stock_loader or draw.random() < 0.5,
        }
    keepers = ["", "" if stock_loader else "loader"]
    stock_sampler = draw.random() < 0.5
    if not stock_sampler and "num_workers" not in options:
        keepers.append("sampler")
    return Reader(
        samples,
        batch=draw.randint(1, 4),
        epochs=draw.choice([None, 1, 2, 3]),
        stock_sampler=stock_sampler,
        stock_loader=stock_loader,
        shuffle=draw.random() < 0.7,
        options=options,
        accumulate=draw.choice([None, None, 2, 3]),
        bad=tuple(draw.sample(range(70), draw.choice([0, 8]))),
        broken=() if stock_loader else tuple(draw.sample(range(70), draw.choice([0, 12]))),
        bar=draw.random() < 0.2,
        in_state=draw.choice(keepers),
    )


def read_in_legs(launch, folder, readers, sizes, draw):
    """Each launch but the last leaves each Job after a few steps."""
    notes = [[] for _ in readers]
    for leg, size in enumerate(sizes, 1):
        lengths = [None if leg == len(sizes) else draw.choice([0, 1, 2, 2, 3, 4]) for _ in readers]

        def body(rank, lengths=lengths):
            dist.init_process_group("gloo")
            return [it.train(folder / str(n), lengths[n]) for n, it in enumerate(readers)]

        run = launch(body, size)
        assert run.results, run.verdict
        assert not run.events("restarting")
        # Many planted skips get a warning of their own.
        assert all("which is over 1%" in it["text"] for it in run.events("warning"))
        for of_rank in run.results:
            for its, more in zip(notes, of_rank, strict=True):
                its += [(leg, *it) for it in more]
    for reader, its in zip(readers, notes, strict=True):
        check(reader, its, sizes)


def check(reader, notes, sizes):
    legs_of_steps = {(step, leg) for leg, _, step, _ in notes if step}
    assert sorted(step for step, _ in legs_of_steps) == list(range(1, len(legs_of_steps) + 1)), reader
    for epoch in range(reader.epochs or 1):
        seen = Counter(it for _, its_epoch, _, samples in notes if its_epoch == epoch for it in samples)
        missing = set(range(reader.samples)) - set(reader.broken) - seen.keys()
        assert len(missing) <= (max(sizes) * (reader.batch - 1) if reader.options.get("drop_last") else 0), (
            reader
        )
        # DistributedSampler pads the epoch for the ranks that begin it.
        first = min((leg for leg, its_epoch, _, _ in notes if its_epoch == epoch), default=1)
        padding = -reader.samples % sizes[first - 1] if reader.stock_sampler else 0
        assert seen.total() - len(seen) <= padding, reader


def test_each_sample_comes_once_through_many_sizes_in_one_epoch(launch, tmp_path):
    read_in_legs(launch, tmp_path, READERS, [2, 3, 3, 1, 2], random.Random(0))
    # The first has ended after an undisturbed epoch, and the second in a loop that was dealt again.
    assert [torch.load(tmp_path / f"{it}/reader/left.pt")["format"] for it in (0, 1)] == [1, 3]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(4))
def test_each_sample_comes_once_with_any_loader(launch, tmp_path, seed):
    draw = random.Random(seed)
    readers = [any_reader(draw) for _ in range(25)]
    read_in_legs(launch, tmp_path, readers, [draw.randint(1, 4) for _ in range(7)], draw)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 24, dist.get_world_size()))


class OwnPlace:
    def __init__(self):
        self.at = 100 * dist.get_rank()

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


def loop_over(folder, iterable, leave_at, state=None, each_step=lambda step: None):
    job = instep.Job(state or {}, name="job", checkpoint_dir=folder)
    batches, items = job.batches(iterable), []
    for item in batches:
        if job.step_count == leave_at:
            job.save("left")
            break
        with job.step() as step:
            each_step(step)
        items += [] if step.filler else [int(item)]
    return job, items


def draws():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


def with_own_state(folder, rank, leave_at):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank)
    norm, counts, drawn = torch.nn.BatchNorm1d(1), {"steps": 0, "own": 0}, []

    def each_step(step):
        drawn.append(draws())
        norm(torch.tensor([[0.0], [2.0 * rank]]))
        counts.update(steps=counts["steps"] + 1, own=counts["own"] + rank + 1)
        step.record(rank=rank)

    job, _ = loop_over(folder, range(5), leave_at, {"norm": norm, "counts": counts}, each_step)
    return {
        "drawn": drawn,
        "counts": counts,
        "batches": int(norm.num_batches_tracked),
        "metrics": None if leave_at else job.metrics(),
        "id": job.id,
    }


def many_jobs(folder, leave_at):
    def body(rank):
        dist.init_process_group("gloo")
        size, results = dist.get_world_size(), {"own": with_own_state(folder / "own", rank, leave_at)}
        iterables = {
            "steps": range(6),
            "steps a rank": range(24 // size),
            "list": list(range(rank, 24, size)),
            "stream": data.DataLoader(Stream(), None),
            "generator": (it for it in range(6)),
        }
        for name, iterable in iterables.items():
            results[name] = loop_over(folder / name, iterable, leave_at)[1]
        torch.manual_seed(0)
        results["alike"] = alike = []
        loop_over(
            folder / "alike", range(5), leave_at, each_step=lambda _: alike.append(torch.rand(1).item())
        )
        sampler = instep.Sampler(range(24))
        job = instep.Job({}, name="job", checkpoint_dir=folder / "len")
        results["len"] = len(batches := job.batches(data.DataLoader(range(24), None, sampler=sampler))), []
        for _ in batches:
            if job.step_count == leave_at:
                job.save("left")
                break
            with job.step():
                results["len"][1].append(job.batch_index)
        try:
            loop_over(folder / "place", place := OwnPlace(), leave_at or 4, {"data": place})
        except RuntimeError as refusal:
            results["place"] = str(refusal)
        return results

    return body


_from_two = {}


@pytest.fixture
def grown(launch, tmp_path):
    """Two ranks take three steps, and three ranks take the rest."""
    if not _from_two:
        _from_two.update(before=launch(many_jobs(tmp_path, 3), 2), after=launch(many_jobs(tmp_path, None), 3))
    assert all(run.results for run in _from_two.values()), [run.verdict for run in _from_two.values()]
    return _from_two["before"], _from_two["after"]


def test_new_rank_gets_its_own_random_streams_and_the_others_keep_theirs(grown):
    before, after = ([it["own"]["drawn"] for it in run.results] for run in grown)
    numbers = [number for rank in before + after for step in rank for number in step]
    assert len(set(numbers)) == len(numbers) == 3 * (2 * 3 + 3 * 2)
    for rank in range(2):
        generator = torch.Generator().manual_seed(rank)
        undisturbed = [torch.rand(1, generator=generator).item() for _ in range(5)]
        assert [step[0] for step in before[rank] + after[rank]] == undisturbed


def test_ranks_that_the_script_seeds_alike_stay_alike(grown):
    generator = torch.Generator().manual_seed(0)
    undisturbed = [torch.rand(1, generator=generator).item() for _ in range(5)]
    assert [it["alike"] for it in grown[1].results] == [undisturbed[3:]] * 3


def test_new_rank_gets_what_all_had_alike_and_begins_its_own_values_afresh(grown):
    own = [it["own"] for it in grown[1].results]
    assert [it["counts"] for it in own] == [{"steps": 5, "own": count} for count in (5, 10, 6)]
    assert [it["batches"] for it in own] == [5, 5, 5]
    assert own[0]["metrics"] == {"rank": pytest.approx((3 * 1 + 2 * 3) / (3 * 2 + 2 * 3))}
    assert {it["id"] for it in own} == {grown[0].results[0]["own"]["id"]}
    resumed = grown[1].events("resumed")[0]
    assert "resumed at step 3 with 3 ranks instead of 2" in resumed["text"]


def test_other_iterables_go_on_from_the_same_fraction_or_the_same_step(grown):
    def rest(name):
        return sorted(item for it in grown[1].results for item in it[name])

    assert rest("steps") == rest("generator") == sorted([3, 4, 5] * 3)
    assert rest("steps a rank") == sorted([*range(2, 8)] * 3)
    assert rest("list") == rest("stream") == list(range(6, 24))
    warnings = [it["text"] for it in grown[1].events("warning")]
    assert sum("may repeat or miss samples" in it for it in warnings) == 4


def test_len_and_batch_index_count_the_whole_epoch(grown):
    assert [it["len"] for it in grown[1].results] == [(9, list(range(3, 9)))] * 3


def test_each_ranks_own_place_in_a_stream_is_refused_with_the_size_that_it_needs(grown):
    for results in grown[1].results:
        assert "state['data'] holds each rank's own place in its data" in results["place"]
        assert "so it needs 2" in results["place"]


def test_another_batch_size_with_the_same_ranks_gives_each_sample_once(launch, tmp_path):
    def body(rank, size, leave_at):
        dist.init_process_group("gloo")
        samples, seen = range(64), []
        loaders = [
            data.DataLoader(samples, size, sampler=data.DistributedSampler(samples)),
            data.DataLoader(
                samples, size, sampler=data.DistributedSampler(samples, shuffle=False, seed=None)
            ),
            instep.DataLoader(samples, size, sampler=instep.Sampler(samples)),
            data.DataLoader(samples[rank::2], size, shuffle=True),
        ]
        for number, loader in enumerate(loaders):
            torch.manual_seed(0)
            job = instep.Job({}, name=str(number), checkpoint_dir=tmp_path)
            seen.append([])
            for batch in job.batches(loader):
                if job.step_count == leave_at:
                    job.save("left")
                    break
                with job.step():
                    seen[-1] += batch.tolist()
        return seen

    runs = [launch(body, 2, args=leg) for leg in [(4, 3), (2, 6), (2, None), (1, None)]]
    for number in range(4):
        assert sorted(it for run in runs for seen in run.results for it in seen[number]) == list(range(64))
    assert [len(run.events("warning")) for run in runs] == [0, 1, 0, 0]


def test_loaders_beside_the_loop_are_warned_of_or_refused_only_when_it_runs(launch, tmp_path):
    def body(rank, first):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        loader = instep.DataLoader(range(40), 2, sampler=instep.Sampler(range(40)))
        next(iter(loader))
        shared = OwnPlace()
        shared.at = 0
        loop_over(tmp_path / "side", range(6), 3 if first else None, {"loader": loader, "shared": shared})
        done = []
        for name, epochs in [("finished", 1), ("extended", 1 if first else 2)]:
            torch.manual_seed(0)
            job = instep.Job({"data": OwnPlace()}, name=name, checkpoint_dir=tmp_path)
            try:
                for _ in job.epochs(epochs):
                    for _ in job.batches(range(2)):
                        with job.step():
                            pass
                done.append(job.step_count)
            except RuntimeError as refusal:
                done.append(str(refusal))
        return done

    assert launch(body, 2, args=(True,)).results == [[2, 2]] * 2
    run = launch(body, 1, args=(False,))
    ((finished, extended),) = run.results
    assert finished == 2 and "cannot be extended: state['data'] holds each rank's own place" in extended
    afresh, shared = (it["text"] for it in run.events("warning"))
    assert "state['loader'] begins its pass afresh" in afresh and "same place in state['shared']" in shared


def test_ranks_that_are_gone_leave_their_metrics_and_their_own_values_are_named(launch, tmp_path):
    def body(rank, leave_at):
        dist.init_process_group("gloo")
        return with_own_state(tmp_path, rank, leave_at)

    assert launch(body, 3, args=(3,)).results
    run = launch(body, 1, args=(None,))
    assert run.results[0]["metrics"] == {"rank": pytest.approx(3 * 3 / (3 * 3 + 2))}
    assert run.results[0]["counts"] == {"steps": 5, "own": 5}
    (warning,) = run.events("warning")
    assert "had their own 'own' in state['counts'], now dropped" in warning["text"]
