"""A Job keeps its promises across hosts."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

from harness import eventually
from resuming.trainee import differences

TESTS = {"PYTHONPATH": Path(__file__).parent.parent}
KILL = "SIGKILL"
slow = pytest.mark.slow
pytestmark = pytest.mark.timeout(400)


def program(hosts, *lines, backend="gloo"):
    hosts.write(
        "\n".join(
            [
                "import torch.distributed as dist",
                "from cluster.job_ranks import *",
                "import nccl_like" if backend == "nccl_like" else "",
                f"out = {str(hosts.shared)!r}",
                f"dist.init_process_group({backend!r})",
                *lines,
                "dist.destroy_process_group()",
            ]
        )
    )


def calm_and_disturbed(hosts, faults, job=None, backend="gloo", **options):
    program(
        hosts,
        f"train(Traveller(**{options}), out, 'calm')",
        f"train(Traveller({faults}, job={job or {}}, **{options}), out, 'disturbed')",
        backend=backend,
    )


def check_finished(hosts):
    for result in hosts.wait(300):
        assert result.status == 0, result.stderr
        assert "Traceback" not in result.stderr


def check_same_bits(hosts, ranks):
    check_finished(hosts)
    calm, disturbed = (
        [torch.load(hosts.shared / f"{name}-{rank}") for rank in range(ranks)]
        for name in ("calm", "disturbed")
    )
    assert differences(calm, disturbed) == []
    assert not any(host.events("steps_lost") or host.events("warning") for host in hosts.all)


def saved_steps(folder):
    return sorted(torch.load(path)["job"]["step"] for path in folder.glob("step-*.pt"))


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=slow)])
def test_steps_are_skipped_filled_and_stopped_as_on_one_host(hosts, count):
    program(hosts, "steps(out)")
    hosts.start(count, ranks=4 // count, env=TESTS)
    check_finished(hosts)
    ranks = [torch.load(hosts.shared / f"steps-{rank}") for rank in range(4)]

    def each(scenario, key):
        return [rank[scenario][key] for rank in ranks]

    def common(scenario, *keys):
        assert all(each(scenario, key) == each(scenario, key)[:1] * 4 for key in keys), ranks
        return [ranks[0][scenario][key] for key in keys]

    assert common("calm", "weight", "lost", "messages") == [66, 0, 1]

    assert each("skips", "committed") == [
        [0, 1, 2, 4, 5],
        [0, 1, 2, 3, 4, 5],
        [0, 1, 2, 3, 5],
        [0, 2, 3, 4, 5],
    ]
    assert common("skips", "weight", "lost") == [0 + 5 / 4 + 9 / 4 + 14 / 4 + 19 / 4 + 5, 3]
    assert each("drains_in_subgroups", "committed") == [[0, 1, 2], [0, 1, 2], [0, 2], [0, 1, 2]]
    assert common("undone", "weight", "lost") == [12, 1]
    skipped = [(event["rank"], event["batch"]) for host in hosts.all for event in host.events("skip")]
    assert sorted(skipped) == [(0, 3), (2, 1), (2, 4), (3, 1), (3, 1)]

    assert common("uneven", "weight", "lost", "metrics") == [3 + 4 + 6 + 8, 0, {"value": 41 / 9}]
    assert each("length_that_lies", "committed") == [[2] * 4, [2] * 4, [2] * 2, [2] * 4]
    assert common("length_that_lies", "weight", "lost") == [8, 1]
    assert common("stop_by_all", "committed", "weight", "lost") == [[0, 1, 2], 3, 0]
    assert common("stop_by_one", "committed", "weight", "lost") == [[0, 1, 2], 3, 1]

    assert common("alone", "each", "sum") == [[0, 2, 4, 6], sum(range(300_000))]
    assert each("alone", "notes") == [["instep: raised on rank 3, in job.evaluate"]] * 3 + [[]]


def test_a_lost_host_and_a_lost_coordinator_cost_nothing_without_a_shared_disk(hosts):
    faults = [(1, "backward", 2, KILL), (1, "forward", 5, "wait"), (0, "forward", 9, "wait")]
    calm_and_disturbed(hosts, faults, {"checkpoint_dir": "saved"}, uneven=1)
    coordinator, second = hosts.start(2, "--host-timeout", 5, env=TESTS)
    second.wait_for("at the fault", timeout=150)
    second.kill()
    replacement = hosts.add(node_rank=1)
    coordinator.wait_for("at the fault", timeout=150)
    assert [event["step"] for event in replacement.events("resumed")] == [15, 5]
    coordinator.kill()

    (result,) = hosts.wait()
    assert (result.status, result.verdict["kind"]) == (1, "unreachable"), result.stderr
    assert saved_steps(replacement.folder / "saved/2")[-1] == 9
    shutil.rmtree(coordinator.folder)
    shutil.rmtree(second.folder)
    shutil.copytree(replacement.folder / "saved", second.folder / "saved")
    calm_and_disturbed(hosts, [], {"checkpoint_dir": "saved"}, uneven=1)
    hosts.start(2, env=TESTS)
    check_same_bits(hosts, 2)
    assert [event["step"] for host in hosts.all for event in host.events("resumed")] == [9, 9]


@slow
@pytest.mark.parametrize("options", [{}, {"uneven": -1}, {"undo": True}, {"stop_at": 11}], ids=str)
def test_a_kill_in_each_part_of_training_loses_nothing(hosts, options):
    epoch = 7 if "uneven" in options else 4  # its steps
    places = [(1, "forward", 1), (2, "backward", 2), (3, "optimizer", 2), (2, "load", epoch + 2)]
    places += [(3, "tail", 2 * epoch), (0, "optimizer", 2 * epoch + 1), (2, "restored", None)]
    calm_and_disturbed(hosts, [(*it, KILL) for it in places], after_block=False, **options)
    hosts.start(2, ranks=2, env=TESTS)
    check_same_bits(hosts, 4)
    assert len(hosts[0].events("restarting")) == len(places)


@slow
def test_a_rank_that_leaves_the_loop_alone_is_named(hosts):
    program(
        hosts,
        "counter = Counter()",
        "counter.run(range(9), after=lambda _: counter.rank == 1 and counter.job.step_count == 4 and exit())",
    )
    for result in hosts.run(2, "--max-restarts", 0, env=TESTS, timeout=200):
        assert (result.verdict["kind"], result.verdict["culprits"]) == ("left", [1]), result.stderr
        assert "call job.stop()" in result.verdict["hint"]


@slow
def test_kills_lose_nothing_on_a_backend_that_is_not_gloo(hosts, nccl_like):
    calm_and_disturbed(hosts, [(1, "backward", 2, KILL), (0, "forward", 5, KILL)], backend="nccl_like")
    hosts.start(2, env=TESTS)
    check_same_bits(hosts, 2)


@slow
@pytest.mark.parametrize("shared", [False, True], ids=["own folders", "shared folder"])
def test_a_signal_to_the_coordinator_saves_on_all_hosts(hosts, shared):
    folder = hosts.shared / "saved" if shared else Path("saved")
    job = {"checkpoint_dir": str(folder), "checkpoint_every": 0, "keep": 2}
    calm_and_disturbed(hosts, [(3, "forward", 5, "wait")], job, seconds_a_step=0.2)
    coordinator, second = hosts.start(2, ranks=2, env=TESTS)
    second.wait_for("at the fault", timeout=200)
    coordinator.process.send_signal(signal.SIGTERM)
    (second.folder / "go").touch()
    for result in hosts.wait():
        assert (result.status, result.verdict) == (128 + signal.SIGTERM, None), result.stderr
    steps = [saved_steps(host.folder / folder / "2") for host in hosts.all]
    assert len(steps[0]) == 2 and steps[0][-1] == steps[1][-1] >= 6
    assert [bool(host.events("checkpoint")) for host in hosts.all] == [True, not shared]

    hosts.start(2, ranks=2, env=TESTS)
    check_same_bits(hosts, 4)
    resumed = [host.events("resumed")[-1] for host in hosts.all]
    assert [(event["step"], bool(event["path"])) for event in resumed] == [(steps[0][-1], True)] * 2


@slow
def test_the_save_of_a_host_that_was_cut_off_does_not_win(hosts):
    folder = hosts.shared / "saved"
    faults = [(1, "forward", 5, "wait"), (1, "forward", 7, "wait")]
    calm_and_disturbed(hosts, faults, {"checkpoint_dir": str(folder)})
    coordinator, frozen = hosts.start(2, "--host-timeout", 5, env=TESTS)
    frozen.wait_for("at the fault", timeout=150)
    frozen.freeze()
    eventually(lambda: coordinator.events("verdict"), 60)
    replacement = hosts.add(node_rank=1)
    replacement.wait_for("at the fault", timeout=150)
    frozen.thaw()
    frozen.wait_for("waits as a spare")
    frozen.process.send_signal(signal.SIGTERM)
    frozen.wait()
    assert saved_steps(folder / "2")[0] == 5
    (replacement.folder / "go").touch()
    hosts.all.remove(frozen)
    check_same_bits(hosts, 2)
    (late,) = (torch.load(path)["job"] for path in (folder / "2").glob("step-00000005.*.pt"))
    assert late["generation"] < torch.load(folder / "2/step-00000012.pt")["job"]["generation"]


@slow
@pytest.mark.parametrize("other_job", [False, True], ids=["later generation", "other job"])
def test_a_file_that_a_late_host_brings_does_not_turn_the_job_back(hosts, other_job):
    job = {"checkpoint_dir": "saved", "checkpoint_every": 0, "keep": 1}
    calm_and_disturbed(hosts, [(1, "forward", 5, "wait")], job)
    second = hosts.start(2, "--host-timeout", 5, env=TESTS)[1]
    second.wait_for("at the fault", timeout=150)
    second.kill()
    stale = torch.load(max((hosts[0].folder / "saved/2").glob("step-*.pt")))
    stale["job"] |= {"generation": 10**6, "launch": ("earlier", 7), "step": 12}
    stale["job"]["id"] = "another" if other_job else stale["job"]["id"]
    path = hosts.folder("host2") / "saved/2/step-00000012.pt"
    path.parent.mkdir(parents=True)
    torch.save(stale, path)
    late = hosts.add(node_rank=1)
    check_finished(hosts)
    assert late.events("resumed")[-1]["step"] == 5
    assert [event["path"] for event in late.events("warning")] == [str(path)]
    kept = [torch.load(it)["job"] for it in path.parent.glob("step-*.pt")]
    assert sorted((it["generation"] > 10**6, it["finished"]) for it in kept) == [
        *[(False, False)] * other_job,
        (True, True),
    ]


@slow
def test_sharded_state_goes_on_from_a_shared_folder(hosts):
    job = {"checkpoint_dir": str(hosts.shared / "saved")}
    program(
        hosts,
        "from resuming.sharded_trainee import Sharded",
        "is_first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'",
        "train(Sharded(), out, 'calm') if is_first else instep.Job({})",
        f"train(Sharded([(1, 'forward', 5, 'SIGKILL')], job={job}, saves_at=(5,)), out, 'disturbed')",
    )
    hosts.start(2, env=TESTS)
    check_finished(hosts)
    calm, disturbed = (
        [torch.load(hosts.shared / f"{name}-{rank}") for rank in range(2)] for name in ("calm", "disturbed")
    )
    assert differences(calm, disturbed) == []
    assert [event["step"] for event in hosts[1].events("resumed")] == [5]
    assert saved_steps(hosts.shared / "saved/2") == [5, 12]


@slow
def test_sharded_state_in_folders_that_are_not_shared_is_refused(hosts):
    program(
        hosts,
        "from resuming.sharded_trainee import Sharded",
        "train(Sharded(job={'checkpoint_dir': 'saved'}), out, 'refused')",
    )
    for result in hosts.run(2, env=TESTS, timeout=200):
        assert result.status == 1 and "needs a folder that all of them share" in result.stderr, result.stderr
