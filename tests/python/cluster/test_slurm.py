"""Jobs under a real Slurm. `make test-slurm` runs these."""

import collections
import re
import time
from pathlib import Path

import pytest

import harness
from cluster import training
from cluster.slurm import running_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

SBATCH_SCRIPT = Path(__file__).parents[3] / "examples/cluster/train.sbatch"


@pytest.fixture
def slurm(tmp_path, guard):
    with running_slurm(tmp_path, ["node1", "node2", "node3"]) as cluster:
        yield cluster


@pytest.mark.parametrize("nodes", [1, 2])
def test_job_loses_no_step_through_a_signal_and_requeues(slurm, tmp_path, nodes):
    harness.write_script(slurm.work, training.SCRIPT)
    log, stop = slurm.work / "log", slurm.work / "stop"
    log.touch()
    flags = ["--parsable", f"--output={log}", *(["--nodes=1"] if nodes == 1 else [])]
    job = slurm.call("sbatch", *flags, SBATCH_SCRIPT, "train.py", stop, env={"RANKS_PER_NODE": "2"}).strip()

    def wait_until(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline and slurm.job(job)["JobState"] != "FAILED", log.read_text()
            time.sleep(0.5)

    def train_in_launch(number):
        """Returns the nodes of that launch."""
        wait_until(lambda: len(training.beginnings(log.read_text())) == number * nodes * 2)
        begun = training.beginnings(log.read_text())[-1]
        wait_until(lambda: begun + 5 in training.numbers(log.read_text()))
        return slurm.call("scontrol", "show", "hostnames", slurm.job(job)["NodeList"]).split()

    first_nodes = train_in_launch(1)
    harness.write_script(slurm.work, training.SCRIPT.replace("first text", "edited text"))
    # The next launch must find the state and the source of a node that it does not have.
    slurm.call("scontrol", "update", f"NodeName={first_nodes[0]}", "State=DRAIN", "Reason=test")
    slurm.call("scancel", "--signal=USR1", job)  # as before the time limit
    assert first_nodes[0] not in train_in_launch(2)
    slurm.call("scontrol", "requeue", job)  # as in a preemption: SIGTERM for every process
    train_in_launch(3)
    stop.touch()
    wait_until(lambda: slurm.job(job)["JobState"] == "COMPLETED")

    output = log.read_text()
    assert slurm.job(job)["Restarts"] == "2"
    last = max(training.numbers(output))
    assert collections.Counter(training.numbers(output)) == dict.fromkeys(range(1, last + 1), nodes), output
    assert {step.ranks for step in training.steps(output)} == {2 * nodes}
    assert output.count(f"ends at {last}, weight {last}.000") == 2 * nodes
    assert "edited text" not in output and output.count("keeps the source") == 2 * nodes
    assert "Stacks and logs" not in output, output
    [directory] = [path for path in (tmp_path / "state/instep/runs").iterdir() if not path.is_symlink()]
    assert directory.name.startswith(f"slurm-{job}-") and not (directory / "state").exists()


def test_srun_needs_no_flag_and_verdicts_name_its_nodes(slurm):
    harness.write_script(
        slurm.work,
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        print(os.environ["SLURMD_NODENAME"], "has rank", dist.get_rank(), "and sum", int(total), flush=True)
        dist.barrier()
        if dist.get_rank() == 2:
            raise ValueError("a bad sample")
        dist.barrier()
        """,
    )
    output = slurm.call("srun", "--nodes=3", "instep", "run", "train.py", check=False)
    ranks = sorted(re.findall(r"node(\d) has rank (\d) and sum 3", output))
    assert ranks == [("1", "0"), ("2", "1"), ("3", "2")], output
    assert len(re.findall(r"rank 2 on node3 +raised ValueError", output)) == 3, output

    crowded = slurm.call("srun", "--nodes=2", "--ntasks-per-node=2", "instep", "run", "train.py", check=False)
    assert crowded.count("use --ntasks-per-node=1") == 4, crowded
