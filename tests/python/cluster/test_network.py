"""Hosts in network namespaces of their own, which are killed, added, frozen and cut off."""

import signal
import time

import pytest

import harness
from cluster import training
from cluster.training import beginnings, numbers, steps

# Long enough for a busy machine.
TIMEOUT = ("--host-timeout", 5)


def start_training(network, count, *flags, **options):
    network.write(training.SCRIPT)
    return network.start(count, *TIMEOUT, *flags, command=("train.py", network.shared / "stop"), **options)


def train_on(host, ranks):
    """Waits until the host has committed a few more steps, in a world of this size."""
    host.wait_for(
        f"of {ranks} ranks, weight", count=host.stdout.count(f"of {ranks} ranks, weight") + 3, timeout=120
    )


def finish(network, *hosts):
    (network.shared / "stop").touch()
    results = [host.wait(120) for host in hosts]
    for result in results:
        assert result.status == 0, result.stderr
    return results


def assert_no_step_lost_or_repeated(*outputs):
    """The outputs are one host's, launch after launch."""
    output = "".join(outputs)
    assert numbers(output) == list(range(1, max(numbers(output)) + 1)), output


@pytest.mark.slow
def test_kubeflows_variables_lead_gloo_past_a_name_that_means_loopback(network):
    text = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("sum", int(total), "over", os.environ["GLOO_SOCKET_IFNAME"], flush=True)
        if dist.get_rank() == 0:
            dist.barrier()
        dist.all_reduce(total)
    """
    network.switch.list_name("host0", listed=False)
    pods = []
    for place, name in enumerate(["host0", "host1"]):
        harness.write_script(network.folder(name), text)
        variables = {
            "PET_NNODES": 2,
            "PET_NODE_RANK": place,
            "PET_MASTER_ADDR": "host0",
            "PET_MASTER_PORT": 23456,
        }
        pods.append(network.launch(name, "run", "train.py", env=variables))
    pods[1].wait_for("waiting for the name 'host0' (PET_MASTER_ADDR)")
    network.switch.list_name("host0", listed=True)

    for result in [pod.wait(120) for pod in pods]:
        assert (result.status, result.stdout) == (1, "sum 3 over eth0\n"), result.stderr
        assert result.verdict["kind"] == "mismatch"
        assert [(rank["rank"], rank["host"]) for rank in result.verdict["ranks"]] == [
            (0, "host0"),
            (1, "host1"),
        ]
    explained = network.launch("host1", "explain").wait().stdout
    assert "rank 0 on host0 (pid" in explained and "rank 1 on host1 (pid" in explained


@pytest.mark.slow
def test_break_that_is_shorter_than_the_timeout_does_no_harm(network):
    wait = f"echo began; until [ -e {network.shared}/stop ]; do sleep 0.1; done"
    first, second = network.start(2, "--host-timeout", 12, command=("--no-python", "sh", "-c", wait))
    second.wait_for("began")
    network.partition(second)
    time.sleep(4)
    network.heal()
    time.sleep(12)
    assert [result.verdict for result in finish(network, first, second)] == [None, None]


def test_hosts_are_added_killed_frozen_and_cut_off(network):
    wait = ("--no-python", "sh", "-c", 'echo "$RANK of $WORLD_SIZE"; exec sleep 600')
    # With no is_host, the endpoint's address shows who coordinates.
    variables = {"INSTEP_RDZV_CONF": "last_call_timeout=0"}
    first, killed = network.start(2, *TIMEOUT, nnodes="2:3", command=wait, env=variables)
    killed.wait_for("1 of 2\n")
    first.wait_for("0 of 2\n")
    frozen = network.add()
    frozen.wait_for("2 of 3\n")
    cut = network.add()
    cut.wait_for("waits as a spare")
    first.wait_for("0 of 3\n")
    killed.kill()
    cut.wait_for("1 of 3\n")
    first.wait_for("0 of 3\n", count=2)
    frozen.freeze()
    network.partition(cut)

    result = cut.wait()
    assert (result.status, result.verdict["kind"]) == (1, "unreachable")
    assert "host0, which serves the store" in result.verdict["summary"]
    first.wait_for("1 of at least 2 hosts has come")
    frozen.thaw()
    frozen.wait_for("1 of 2\n")
    first.wait_for("0 of 2\n", count=2)
    first.process.send_signal(signal.SIGTERM)
    assert [host.wait().status for host in (first, frozen)] == [128 + signal.SIGTERM] * 2
    assert first.stdout == "0 of 2\n0 of 3\n0 of 3\n0 of 2\n"
    lost = [(it["kind"], [rank["host"] for rank in it["ranks"]]) for it in first.events("verdict")]
    assert lost == [("unreachable", ["host1"]), ("unreachable", ["host3", "host2"])]


@pytest.mark.slow
def test_only_one_side_of_a_partition_commits_and_the_other_sides_save_never_wins(network):
    first, second = start_training(network, 2, nnodes="1:2", env={"CHECKPOINTS": "checkpoints"})
    train_on(second, 2)
    network.partition(second)
    cut_off = second.wait(120)
    assert (cut_off.status, cut_off.verdict["kind"]) == (1, "unreachable")
    assert list((second.folder / "checkpoints").rglob("*.pt")), cut_off.stderr
    train_on(first, 1)
    first.process.send_signal(signal.SIGTERM)
    stopped = first.wait(120)
    assert stopped.status == 128 + signal.SIGTERM
    assert_no_step_lost_or_repeated(stopped.stdout)
    # The cut may come between one side's learning of a commit and the other's.
    together = [step for step in steps(stopped.stdout) if step.ranks == 2]
    assert {step.ranks for step in steps(cut_off.stdout)} == {2}
    assert abs(len(steps(cut_off.stdout)) - len(together)) <= 1

    # Even as the coordinator, and with the file that was written last.
    for path in (second.folder / "checkpoints").rglob("*.pt"):
        path.touch()
    network.heal()
    network.address = "host1"
    start_training(network, 0, nnodes="2:2", env={"CHECKPOINTS": "checkpoints"})
    for result in finish(network, network.add(name="host1"), network.add(name="host0")):
        assert beginnings(result.stdout) == [max(numbers(stopped.stdout))]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_job_goes_on_while_hosts_are_added_killed_and_frozen(network):
    [first] = start_training(network, 1, nnodes="1:3", ranks=2)
    train_on(first, 2)
    second = network.add()
    train_on(second, 4)
    third = network.add()
    train_on(third, 6)
    network.power_off(second)
    train_on(third, 4)
    third.freeze()
    train_on(first, 2)
    third.thaw()
    train_on(first, 4)  # it comes back with a state that is out of date
    result, _ = finish(network, first, third)
    assert_no_step_lost_or_repeated(result.stdout)
    assert [event["hosts"] for event in first.events("generation")] == [1, 2, 3, 2, 1, 2]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_replacement_host_gets_its_state_from_a_peer(network):
    first, second = start_training(network, 2)
    train_on(second, 2)
    network.power_off(second)
    first.wait_for("node rank 1 is missing", timeout=120)
    replacement = network.add(node_rank=1)
    train_on(replacement, 2)
    result, replaced = finish(network, first, replacement)
    assert_no_step_lost_or_repeated(result.stdout)
    assert beginnings(replaced.stdout) == beginnings(result.stdout)[1:] != [0]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("shared", [False, True], ids=["own disks", "shared disk"])
def test_hosts_that_lose_the_stores_host_save_and_the_next_launch_goes_on(network, shared):
    flags = ("--run-dir", network.shared / "run" if shared else "run")
    first, *others = start_training(network, 3, *flags)
    train_on(others[0], 3)
    network.power_off(first)
    results = network.wait(120)
    for result in results:
        assert (result.status, result.verdict["kind"]) == (1, "unreachable")
        assert (
            "host0, which serves the store" in result.stderr and "run again with --run-dir" in result.stderr
        )
    network.heal()
    committed = max(max(numbers(result.stdout)) for result in results)
    for result in finish(network, *start_training(network, 3, *flags)):
        assert beginnings(result.stdout) == [committed]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_late_save_of_a_frozen_host_does_not_win_on_a_shared_disk(network):
    variables = {"CHECKPOINTS": network.shared / "checkpoints"}
    first, second = start_training(network, 2, nnodes="1:2", env=variables)
    train_on(second, 2)
    second.freeze()
    network.partition(second)
    train_on(first, 1)
    first.process.send_signal(signal.SIGTERM)
    stopped = first.wait(120)
    second.thaw()
    assert second.wait(120).verdict["kind"] == "unreachable"
    network.heal()
    for result in finish(network, *start_training(network, 2, nnodes="2:2", env=variables)):
        assert beginnings(result.stdout) == [max(numbers(stopped.stdout))]
