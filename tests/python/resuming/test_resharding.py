"""Sharded state goes on with another number of ranks, and on other meshes."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils import data

import instep

from .sharded_trainee import Sharded
from .trainee import differences

FORMAT_2 = Path(__file__).with_name("format-2.tar.xz")


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(whole, value))
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).clone()
    return value


def picture_of(state):
    saved = {}
    for name in ("model", "optimizer", "schedule", "average"):
        if hasattr(entry := state[name], "consolidate_state_dict"):
            entry.consolidate_state_dict()
            if dist.get_rank():
                continue
        saved[name] = whole(entry.state_dict())
    return saved


def leg(folder, kind, steps):
    """Returns the state as it was restored and as it was left, and the samples in between."""
    trainee = Sharded(kind=kind)
    trainee.rank, trainee.attempt = dist.get_rank(), 0
    state = trainee.build()
    trainee.running = job = instep.Job(state, name="1", checkpoint_dir=folder)
    restored, seen = picture_of(state), []
    rows = list(enumerate(torch.randn(72, 4, generator=torch.Generator().manual_seed(0))))
    copies = {"tensor": dist.get_world_size(), "fsdp+tensor": dist.get_world_size() // 2}.get(kind, 1)
    sampler = data.DistributedSampler(rows, dist.get_world_size() // copies, trainee.rank // copies)
    for indices, values in job.batches(data.DataLoader(rows, 3, sampler=sampler)):
        if job.step_count == steps:
            job.save("left")
            break
        trainee.step(indices, values)
        seen += [] if trainee.rank % copies else indices.tolist()
    return restored, picture_of(state), seen


def run_legs(launch, tmp_path, legs):
    """Each leg has a number of ranks, the step at which it ends, and a kind of sharding for each Job."""

    def body(rank, steps, kinds):
        dist.init_process_group("gloo")
        return [leg(tmp_path / f"job{number}", kind, steps) for number, kind in enumerate(kinds)]

    runs = [launch(body, ranks, args=(steps, kinds)) for ranks, steps, kinds in legs]
    assert all(run.results for run in runs), [run.verdict for run in runs]
    for job in range(len(legs[0][2])):
        for before, after in itertools.pairwise(runs):
            assert before.results[0][job][1]["optimizer"]["state"]
            assert differences(after.results[0][job][0], before.results[0][job][1]) == []
        seen = Counter(sample for run in runs for rank in run.results for sample in rank[job][2])
        assert seen == Counter(range(72))


def test_shards_are_cut_anew_for_more_ranks_and_for_fewer(launch, tmp_path):
    kinds = ["fsdp", "zero"]
    run_legs(launch, tmp_path, [(2, 3, kinds), (3, 5, kinds), (1, None, kinds)])


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_shards_are_cut_anew_for_meshes_of_other_shapes(launch, tmp_path):
    first = ["hsdp", "fsdp", "tensor", "fsdp+tensor"]
    second = ["fsdp", "hsdp", "tensor", "fsdp+tensor"]
    run_legs(launch, tmp_path, [(4, 2, first), (2, 4, second), (4, None, first)])


class Table:
    """Makes its tensor in the first step, on a mesh that nothing else in the state uses."""

    def __init__(self):
        self.values = None

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, saved):
        self.values = saved["values"]


def test_format_2_opens_with_its_own_and_another_size_and_what_cannot_be_resharded_is_named(launch, tmp_path):
    """Two ranks of `leg` saved it after step 3, under `fully_shard`."""

    def body(rank, folder):
        dist.init_process_group("gloo")
        restored, _, seen = leg(folder, "fsdp", None)
        trainee, table = Sharded(), Table()
        trainee.rank, trainee.attempt = rank, 0
        try:
            job = instep.Job(trainee.build() | {"table": table}, name="1", checkpoint_dir=tmp_path / "table")
        except RuntimeError as refusal:
            return restored, seen, str(refusal)
        mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("rows",))
        table.values = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
        job.save("left")
        return restored, seen, ""

    runs = []
    for ranks in (2, 1):
        shutil.unpack_archive(FORMAT_2, tmp_path / str(ranks) / "1", filter="data")
        runs.append(run := launch(body, ranks, args=(tmp_path / str(ranks),)))
        if run.verdict and torch.__version__ < "2.16":  # which wrote it
            assert "a newer torch" in run.verdict["summary"]
            return
        assert run.results, run.verdict
        assert run.events("resumed")[0]["step"] == 3
    same, fewer = (sorted(sample for rank in run.results for sample in rank[1]) for run in runs)
    assert same == fewer == sorted(list(data.DistributedSampler(range(72), 1, 0))[18:])
    restored = runs[0].results[0][0]
    assert restored["optimizer"]["state"][0]["step"] == restored["model"]["1.num_batches_tracked"] == 3
    assert differences(runs[1].results[0][0], restored) == []
    assert "does not say how large its batches were" in runs[1].events("warning")[1]["text"]
    assert "table.values cannot be resharded: it is S(0) on a mesh of rows=2 there" in runs[1].results[0][2]
