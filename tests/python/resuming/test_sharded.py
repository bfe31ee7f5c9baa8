"""Sharded state has no donor. It resumes from checkpoints, and still ends with the same bits."""

import errno
import fractions
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import instep

from .sharded_trainee import Sharded, network
from .trainee import differences

KILL = "SIGKILL"
slow = pytest.mark.slow
_calm = {}


@pytest.fixture
def calm(launch):
    """The results of an undisturbed run with no checkpoints."""

    def results(kind="fsdp", ranks=2, **options):
        key = kind, ranks, *options.items()
        if key not in _calm:
            run = launch(Sharded(kind=kind, **options), ranks)
            assert run.results, run.verdict
            _calm[key] = run.results
        return _calm[key]

    return results


def saving(folder, faults=(), *, job=None, **options):
    return Sharded(list(faults), job={"checkpoint_dir": folder} | (job or {}), **options)


def steps_of(run, event):
    return [it["steps" if event == "steps_lost" else "step"] for it in run.events(event)]


def texts_of(run, event):
    return "\n".join(it["text"] for it in run.events(event))


def names_in(folder):
    """Without the tokens of the shards' folders."""
    paths = [path for path in (folder / "1").iterdir() if path.name != ".lock"]
    return sorted(path.name.partition(".")[0] + path.suffix for path in paths)


def pairs(*stems):
    return [f"{stem}.{kind}" for stem in stems for kind in ("dcp", "pt")]


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("fsdp", 2),
        ("zero", 2),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("fsdp", 1),
                ("fsdp", 3),
                ("zero", 3),
                ("tensor", 2),
                ("hsdp", 4),
                ("fsdp+tensor", 4),
            ]
        ),
    ],
)
def test_failures_cost_the_steps_since_the_last_checkpoint(launch, calm, tmp_path, kind, ranks):
    faults = [(ranks - 1, "forward", 5, "oom"), (0, "optimizer", 10, KILL)]
    run = launch(saving(tmp_path, faults, kind=kind, saves_at=(3, 8)), ranks)
    assert run.results, run.verdict
    assert differences(run.results, calm(kind, ranks)) == []
    assert steps_of(run, "resumed") == [3, 8]
    # A peer of the killed rank may have committed one more.
    assert steps_of(run, "steps_lost") in ([2, 2], [2, 3])
    assert "2 committed steps are lost" in (line := texts_of(run, "steps_lost")) and "of step 3" in line
    assert "cannot be skipped. It failed: OutOfMemoryError" in run.events("verdict")[0]["summary"]
    # ZeroRedundancyOptimizer communicates in its update, which gets the usual warning.
    assert all("after the step's update" in it["text"] for it in run.events("warning"))
    assert len(names_in(tmp_path)) == 8 and names_in(tmp_path)[-2:] == pairs("step-00000012")


def test_without_a_checkpoint_dir_it_warns_and_starts_again(launch, calm):
    run = launch(Sharded([(1, "forward", 5, KILL)]))
    assert differences(run.results, calm()) == []
    assert steps_of(run, "steps_lost") == [5] and "from the start" in texts_of(run, "steps_lost")
    assert "Give the Job a checkpoint_dir" in texts_of(run, "warning")
    assert not run.events("checkpoint")


def test_job_that_gives_up_has_saved_what_its_verdict_says(launch, calm, tmp_path):
    failed = launch(saving(tmp_path, [(1, "forward", 6, "oom")] * 9))
    assert len(failed.events("restarting")) == 3
    assert steps_of(failed, "steps_lost") == [6]
    assert f"Step 6 is saved in {tmp_path}/1/step-00000006.pt" in failed.verdict["hint"]
    assert differences(launch(saving(tmp_path)).results, calm()) == []


def test_verdict_does_not_promise_a_checkpoint_that_was_never_written(launch, tmp_path):
    run = launch(saving(tmp_path, [(1, "forward", 2, KILL)]), max_restarts=0)
    assert "no checkpoint of it had been written" in run.verdict["hint"]
    assert "is saved" not in run.verdict["hint"] and names_in(tmp_path) == []


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=slow)])
def test_checkpoints_come_by_rank_0s_clock_and_a_kill_in_one_tears_nothing(launch, calm, tmp_path, rank):
    class Dying(Sharded):
        def reach(self, place):
            time.sleep(0.05 * (place == "forward"))
            if (self.rank, self.attempt, place) == (rank, 0, "optimizer") and list(tmp_path.glob("1/*.pt")):
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)

        def train(self):
            self.job["checkpoint_every"] = 600 * self.rank
            return super().train()

    run = launch(Dying(job={"checkpoint_dir": tmp_path, "keep": 1}))
    assert differences(run.results, calm()) == []
    assert len(run.events("restarting")) == 1 and 0 < steps_of(run, "resumed")[0] < 12
    assert "damaged" not in texts_of(run, "warning")
    assert names_in(tmp_path) == pairs("step-00000012")


def test_full_disk_on_one_rank_is_reported_and_training_goes_on(launch, calm, tmp_path):
    class Full(Sharded):
        def reach(self, place):
            def fail(_):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            if (self.rank, self.steps()) == (1, 4):
                os.fsync = fail

    run = launch(Full(job={"checkpoint_dir": tmp_path, "keep": 1}, saves_at=(2, 6)))
    assert differences(run.results, calm()) == []
    assert steps_of(run, "warning") == [6, 12]
    assert "rank 1 could not write its part: No space left on device" in texts_of(run, "warning")
    assert names_in(tmp_path) == pairs("named", "step-00000002")
    assert torch.load(tmp_path / "1/named.pt", weights_only=True)["job"]["step"] == 2


@pytest.fixture
def finished(launch, tmp_path, tmp_path_factory):
    """A folder with checkpoints of steps 3, 6, 9 and 12, and `named`, of step 9."""
    original = tmp_path_factory.getbasetemp() / "finished sharded"
    if not original.exists():
        assert launch(saving(original, saves_at=(3, 6, 9), job={"keep": 4})).results
    return Path(shutil.copytree(original, tmp_path / "saved"))


def shards_of(folder, stem):
    (shards,) = folder.glob(f"1/{stem}.*.dcp")
    return shards


def test_damaged_shards_are_named_and_the_checkpoint_before_is_used(launch, calm, finished):
    flipped = shards_of(finished, "step-00000012") / "__1_0.distcp"
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    os.truncate(torn := shards_of(finished, "step-00000009") / ".metadata", 99)
    (missing := shards_of(finished, "step-00000006") / "__0_0.distcp").unlink()
    run = launch(saving(finished))
    assert all(str(path) in texts_of(run, "warning") for path in (flipped, torn, missing))
    assert steps_of(run, "resumed") == [3]
    assert differences(run.results, calm()) == []


@slow
def test_finished_job_gives_its_final_state_and_more_epochs_extend_it(launch, calm, finished):
    run = launch(saving(finished, epochs=4))
    assert "already finished, at step 12" in texts_of(run, "resumed")
    assert differences(run.results, calm(epochs=4)) == []
    assert names_in(finished) == pairs("named", "step-00000009", "step-00000012", "step-00000016")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_torch_loads_the_whole_model_in_one_process(calm, finished):
    import torch.distributed.checkpoint as dcp

    path = finished / "1/step-00000012.pt"
    saved = torch.load(path, weights_only=True)
    whole = {"model": network().state_dict()}
    dcp.load(whole, checkpoint_id=path.with_suffix(saved["shards"]["suffix"]))
    first, second = (it["model"] for it in calm())
    assert saved["format"] == 2
    assert torch.equal(whole["model"]["0.weight"], torch.cat([first["0.weight"], second["0.weight"]]))
    assert torch.equal(whole["model"]["1.running_mean"], first["1.running_mean"])


def test_index_of_the_shards_may_name_only_torchs_own_records(tmp_path):
    from instep.resuming.sharded import _dcp

    (tmp_path / ".metadata").write_bytes(pickle.dumps(fractions.Fraction(1, 2)))
    with pytest.raises(RuntimeError, match=r"it names fractions\.Fraction"):
        _dcp.load(tmp_path, {})


def test_checkpoint_that_does_not_fit_is_refused_and_left_alone(launch, finished):
    before = sorted(finished.rglob("*"))

    def body(rank):
        dist.init_process_group("gloo")
        reasons = []
        for options in ({"width": 5}, {"kind": "zero"}, {"job": {"config": {"rate": 1}}}):
            trainee = saving(finished, **options)
            trainee.rank, trainee.attempt = rank, 0
            with pytest.raises(RuntimeError, match="does not fit this Job") as refusal:
                instep.Job(trainee.build(), name="1", **trainee.job)
            reasons.append(str(refusal.value))
        with pytest.raises(RuntimeError, match="its state is sharded"):
            instep.Job({"model": network()}, name="1", checkpoint_dir=finished)
        return reasons

    run = launch(body)
    assert run.results, run.verdict
    for width, kind, config in run.results:
        assert "model.0.weight has shape [5, 4], but [7, 4] there" in width
        assert "model.0.weight is not sharded, but is there" in kind
        assert "config['rate'] is 1, but not set there" in config
    assert sorted(finished.rglob("*")) == before


@slow
@pytest.mark.parametrize(
    ("place", "step", "options"),
    [
        ("forward", 5, {}),
        ("tail", 8, {}),
        ("end", 12, {}),  # while the final checkpoint is written
        ("tail", 8, {"counts_epochs_itself": True}),
    ],
)
def test_signal_saves_and_a_relaunch_goes_on(
    start_instep, script, launch, calm, tmp_path, place, step, options
):
    program = script(f"""
        import os, time
        from resuming.sharded_trainee import Sharded

        class Slow(Sharded):
            def reach(self, place):
                if self.steps() == 12:
                    os.fsync = lambda _: time.sleep(0.4)
                if (self.rank, place, self.steps()) == (0, {place!r}, {step}):
                    time.sleep(0.2)
                    print("ready", flush=True)
                    time.sleep(1)

        Slow(job={{"checkpoint_dir": "saved"}}, **{options})()
    """)
    tests = {"PYTHONPATH": Path(__file__).parent.parent}
    running = start_instep("run", "--nproc-per-node", 2, program, env=tests)
    running.wait_for("ready")
    running.process.send_signal(signal.SIGTERM)
    result = running.wait()
    assert (result.status, result.verdict) == (128 + signal.SIGTERM, None), result.stderr
    run = launch(saving(tmp_path / "saved", **options))
    assert steps_of(run, "resumed") == [step + (place == "forward")], result.stderr
    assert differences(run.results, calm(**options)) == []


@slow
def test_job_that_is_left_by_a_break_is_saved_as_the_ranks_end(launch, calm, tmp_path):
    assert steps_of(launch(saving(tmp_path, breaks_at=7)), "checkpoint") == [7]
    assert differences(launch(saving(tmp_path)).results, calm()) == []


@slow
def test_rank_0_that_leaves_alone_does_not_wait_for_ever_to_save(launch, tmp_path):
    def body(rank):
        dist.init_process_group("gloo")
        trainee = saving(tmp_path, breaks_at=None if rank else 2)
        trainee.rank, trainee.attempt = rank, 0
        trainee.train()

    run = launch(body)
    assert run.verdict["kind"] == "left" and not list(tmp_path.glob("1/*.pt"))


def test_state_that_no_checkpoint_could_hold_is_refused_with_the_reason(launch, tmp_path):
    def body(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.distributed.tensor import DTensor, Partial, Replicate

        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", (2,))
        sharded = fully_shard(network(), mesh=mesh)

        def holding(values, placement):
            return torch.nn.ParameterList([DTensor.from_local(values, mesh, [placement])])

        head = torch.nn.ParameterList([torch.full((1,), float(rank))])
        ddp = torch.nn.parallel.DistributedDataParallel(network())
        overlapping = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=1)
        for reason, state in {
            "Use fully_shard": {"model": FullyShardedDataParallel(network(), device_id=torch.device("cpu"))},
            "overlap_with_ddp": {"model": ddp, "optimizer": overlapping},
            "Partial placement": {"model": holding(torch.ones(1), Partial())},
            "best.weight is a DTensor": {"model": sharded, "best": {"weight": sharded[0].weight.detach()}},
            "different values for one part of model.0": {"model": holding(head[0].detach(), Replicate())},
            "stages of a pipeline": {"model": torch.nn.ModuleDict({f"stage{rank}": sharded})},
            "different parameters": {"model": sharded, "optimizer": torch.optim.SGD(head.parameters())},
        }.items():
            with pytest.raises(RuntimeError, match=reason):
                instep.Job(state, checkpoint_dir=tmp_path).save()
        job = instep.Job({"model": (late := network())})
        fully_shard(late, mesh=mesh)
        with pytest.raises(RuntimeError, match="shard it before"):
            next(iter(job.batches(range(1))))

    run = launch(body)
    assert run.results, run.verdict
    assert not list(tmp_path.glob("*/*.pt"))
