"""Hosts come and go within one epoch. The model itself counts each step and each sample that is committed."""

import itertools
import json
import re
import signal

import pytest

from harness import eventually

SCRIPT = """
import json, logging, os, sys, time
import torch
import torch.distributed as dist
import instep

hurry, kind, checkpoints = sys.argv[1], sys.argv[2], (sys.argv[3:] or [None])[0]
SAMPLES = 6000
logging.basicConfig(filename="ranks.log", level=logging.INFO)

class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(SAMPLES + 1))  # the last one counts steps

    def forward(self, samples):
        return -self.counts[samples].sum() - self.counts[-1]

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
module = Counts()
if kind == "sharded":
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(module, mesh=dist.init_device_mesh("cpu", (size,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(module)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
if kind == "ours":
    loader = instep.DataLoader(range(SAMPLES), 10, sampler=instep.Sampler(range(SAMPLES)), num_workers=1)
else:
    sampler = torch.utils.data.DistributedSampler(range(SAMPLES))
    loader = torch.utils.data.DataLoader(range(SAMPLES), 10, sampler=sampler)
job = instep.Job({"model": model, "optimizer": optimizer}, checkpoint_dir=checkpoints, checkpoint_every=2)
for _ in job.epochs(1):
    for samples in job.batches(loader):
        with job.step() as step:
            if rank == 1 and job.batch_index == 1 and kind != "sharded":
                print("skipping", samples.tolist(), flush=True)
                step.skip()
            optimizer.zero_grad()
            model(samples).backward()
            dist.all_reduce(real := torch.tensor(float(not step.filler)))
            module.counts.grad.mul_(real.item()).round_()
            optimizer.step()
        if step.committed and rank == 0:
            print(f"step {job.step_count} of {size} ranks, {real.item():.0f} real.", flush=True)
        time.sleep(0 if os.path.exists(hurry) else 1)
counts = (module.counts.full_tensor() if kind == "sharded" else module.counts).int().tolist()
odd = {sample: count for sample, count in enumerate(counts[:-1]) if count != 1}
print("result", json.dumps({"odd": odd, "turns": counts[-1], "steps": job.step_count}), flush=True)
dist.destroy_process_group()
"""
SECONDS = 150


class Training:
    def __init__(self, rig, kind, checkpoints=None):
        self.rig, self.hurry = rig, rig.shared / "hurry"
        self.command = ["train.py", self.hurry, kind, *filter(None, [checkpoints])]
        self.earlier = []  # the hosts of earlier launches
        rig.write(SCRIPT)

    def start(self, count, nnodes, ranks=1):
        self.earlier += self.rig.all
        return self.rig.start(count, nnodes=nnodes, ranks=ranks, command=self.command)

    def steps(self):
        """The number, the ranks and the ranks with a real batch, as the coordinator has printed them."""
        output = "".join(host.stdout for host in (*self.earlier, self.rig[0]))
        return [tuple(map(int, it)) for it in re.findall(r"step (\d+) of (\d+) ranks, (\d+) real\.", output)]

    def go_on_with(self, ranks):
        """Waits for three more steps with so many."""
        before = len(self.steps())

        def has():
            assert self.rig[0].process.poll() is None, self.rig[0].stderr
            return [it[1] for it in self.steps()[before:][-3:]] == [ranks] * 3

        eventually(has, SECONDS)

    def finish(self, hosts):
        self.hurry.touch()
        results = [host.wait(SECONDS) for host in hosts]
        assert [it.status for it in results] == [0] * len(hosts), results[0].stderr
        first, *others = (
            json.loads(line) for it in results for line in re.findall(r"result (.*)", it.stdout)
        )
        assert others == [first] * (self.steps()[-1][1] - 1)
        return first

    def sizes(self):
        return [size for size, _ in itertools.groupby(it[1] for it in self.steps())]

    def check(self, result):
        """No step is lost or repeated, and each sample is committed once unless it was skipped."""
        assert [it[0] for it in self.steps()] == list(range(1, result["steps"] + 1))
        assert result["turns"] == sum(it[2] for it in self.steps())
        output = "".join(host.stdout for host in (*self.earlier, *self.rig.all))
        (skipped,) = re.findall(r"skipping (.*)", output)
        assert result["odd"] == {str(sample): 0 for sample in json.loads(skipped)}
        assert not self.rig[0].events("steps_lost") and not self.rig[0].events("warning")


@pytest.mark.slow
def test_job_goes_on_without_a_killed_host_and_takes_a_new_one_in(hosts):
    training = Training(hosts, "ours")
    first, second = training.start(2, "1:2")
    training.go_on_with(2)
    second.kill()
    training.go_on_with(1)
    third = hosts.add()
    training.go_on_with(2)
    training.check(training.finish([first, third]))
    assert training.sizes() == [2, 1, 2]
    assert [it["kind"] for it in first.events("verdict")] == ["unreachable"]
    assert not list(hosts.shared.parent.rglob("step-*.pt"))
    logged = re.findall(r"INFO:instep:generation \d+ has (.*)", (first.folder / "ranks.log").read_text())
    assert logged == ["2 ranks, on host0 and host1", "1 rank, on host0", "2 ranks, on host0 and host2"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_hosts_of_two_ranks_come_are_killed_and_are_preempted(hosts):
    training = Training(hosts, "stock")
    first, second = training.start(2, "1:3", ranks=2)
    training.go_on_with(4)
    third = hosts.add()
    training.go_on_with(6)
    second.kill()
    training.go_on_with(4)
    third.process.send_signal(signal.SIGTERM)
    training.go_on_with(2)
    training.check(training.finish([first]))
    assert training.sizes() == [4, 6, 4, 2]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_side_with_the_coordinator_goes_on_and_the_other_host_can_come_back(network):
    training = Training(network, "stock", "checkpoints")
    first, second, third = training.start(3, "2:3")
    training.go_on_with(3)
    network.partition(second)
    training.go_on_with(2)
    assert second.wait(SECONDS).status == 1
    assert list(second.folder.glob("checkpoints/1/step-*.pt"))
    network.heal()
    again = network.add(name=second.name)
    training.go_on_with(3)
    training.check(training.finish([first, third, again]))
    assert training.sizes() == [3, 2, 3]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_one_host_goes_on_alone_from_what_it_saved_when_the_coordinator_was_lost(hosts):
    training = Training(hosts, "ours", "checkpoints")
    first, second = training.start(2, "1:2")
    training.go_on_with(2)
    first.kill()
    assert second.wait(SECONDS).status == 1
    printed = training.steps()[-1][0]
    training.hurry.touch()
    result = hosts.launch(second.name, "run", "--standalone", *training.command).wait(SECONDS)
    assert result.status == 0, result.stderr
    # The coordinator may have been killed before it printed a step, or before its vote had left.
    resumed = int(re.search(r"resumed at step (\d+) with 1 rank instead of 2", result.stderr)[1])
    assert abs(resumed - printed) <= 1
    skipped = json.loads(re.search(r"skipping (.*)", second.stdout)[1])
    assert json.loads(re.search(r"result (.*)", result.stdout)[1])["odd"] == dict.fromkeys(
        map(str, skipped), 0
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_sharded_state_takes_a_host_in_at_no_cost_and_loses_one_at_that_of_the_unsaved_steps(hosts):
    training = Training(hosts, "sharded", hosts.shared / "checkpoints")
    first, second = training.start(2, "2:3")
    training.go_on_with(2)
    third = hosts.add()
    training.go_on_with(3)
    numbers = [it[0] for it in training.steps()]
    assert numbers == list(range(1, len(numbers) + 1)) and not first.events("steps_lost")
    second.kill()
    training.go_on_with(2)
    result = training.finish([first, third])
    assert training.sizes() == [2, 3, 2]
    lost = sum(it["steps"] for it in first.events("steps_lost"))
    assert len(training.steps()) - result["steps"] in (lost, lost - 1)  # a step may not have been printed
    # Evening the last shares out repeats at most one sample.
    assert list(result["odd"].values()) in ([], [2])


OWN_PLACES = """
import os, sys, time
import torch.distributed as dist
import instep

class Stream:
    def __iter__(self):
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.1)
            yield 0
    def state_dict(self):
        return {"file": dist.get_rank()}
    def load_state_dict(self, saved):
        pass

dist.init_process_group("gloo")
job = instep.Job({"data": (stream := Stream())})
for _ in job.batches(stream):
    with job.step():
        print(f"a step of {dist.get_world_size()}", flush=True)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_job_that_more_ranks_could_not_resume_takes_no_host_in_and_goes_on(hosts):
    hosts.write(OWN_PLACES)
    first, second = hosts.start(2, nnodes="2:3", command=["train.py", end := hosts.shared / "end"])
    first.wait_for("a step of 2", timeout=SECONDS)
    hosts.add()
    first.wait_for("a new host is not taken in, since state['data'] holds each rank's own", timeout=SECONDS)
    first.wait_for("a step of 2", count=first.stdout.count("a step of 2") + 3)
    end.touch()
    assert [host.wait(SECONDS).status for host in (first, second)] == [0, 0]
    assert len(first.events("generation")) == 1
