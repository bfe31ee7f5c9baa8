"""Status, the timeline and the warning of a slow rank, for real runs of unedited scripts."""

import contextlib
import io
import os
import re
import signal
import sys
import time

import pexpect
import pytest

import harness
from cluster.hosts import Hosts
from instep.report._history import read_history
from instep.report._status import read_status
from verdicts import check_healthy

from .commands import events_of, status_of, text_of

# The last rank is slow in the way that its argument names. It rests while `hold` exists.
TRAINING = """
    import logging, os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo"); logging.basicConfig(filename=f"{dist.get_rank()}.log")
    odd = dist.get_rank() == dist.get_world_size() - 1
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.25 if odd and sys.argv[1] == "data" else 0.01)  # line 7
                yield torch.ones(4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizers = [torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()]
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples()), 1):
        time.sleep(0.25 if odd and sys.argv[1] == "compute" else 0.01)  # line 12
        while odd and os.path.exists("hold"): time.sleep(0.05)  # line 13
        model(batch).sum().backward()  # line 14
        for optimizer in optimizers: optimizer.step()
        done = torch.tensor(float(os.path.exists("done")))
        dist.all_reduce(done)
        if done: break
    print(step)
"""
SLOW = "instep: warning: rank {} is steadily slower than the rest, because of its {}\n"


def test_unedited_script_is_seen_from_its_first_step_to_its_end(start_instep, script, tmp_path):
    running = start_instep("run", "--nproc-per-node", 2, "--stall-notice", 6, script(TRAINING), "data")
    running.wait_for(SLOW.format(1, "data"), timeout=150)
    run_dir = running.run_dir
    harness.eventually(lambda: "WARNING:instep:rank 1 is steadily slower" in (tmp_path / "0.log").read_text())

    status = status_of(tmp_path, run_dir)
    fast, slow = status["ranks"]
    assert (status["state"], status["waited_for"]["ranks"]) == ("running", [1])
    assert fast["counts"] == "optimizer steps" and abs(fast["step"] - slow["step"]) <= 1
    assert 1 < slow["steps_per_second"] <= 4 and slow["memory"] > 50 * 2**20
    assert fast["shares"]["peers"] > 0.4 > fast["shares"]["data"]
    assert slow["shares"]["data"] > 0.4 > slow["shares"]["peers"]

    (tmp_path / "hold").touch()
    harness.eventually(lambda: (read_status(run_dir)["waited_for"] or {}).get("seconds"))
    lines = text_of(tmp_path, run_dir).splitlines()
    assert lines[2].startswith("The others have waited") and lines[2].endswith(" s for rank 1.")
    assert "DDP gradients" in lines[-2] and lines[-2].endswith("train.py:14")
    assert lines[-1].split()[0] == "*1" and lines[-1].split()[-2:] == ["computing", "train.py:13"]
    time.sleep(1)  # so that the history has a step of over a second
    (tmp_path / "hold").unlink()

    variables = harness.environment(tmp_path, {"TERM": "xterm", "COLUMNS": None, "LINES": None})
    top = pexpect.spawn(sys.executable, ["-m", "instep", "top"], env=variables, timeout=60, encoding="utf-8")
    with contextlib.closing(top):
        top.logfile_read = screen = io.StringIO()
        top.expect("step/s")
        top.expect("step/s")
        (tmp_path / "done").touch()
        top.expect(pexpect.EOF)
    assert top.exitstatus == 0
    assert "with status 0" in screen.getvalue().rpartition("\x1b[?1049l")[2]

    result = running.wait()
    assert result.status == 0 and result.stderr.count("steadily slower") == 1
    assert "rank 1  waiting for data  train.py:7  time.sleep(" in result.stderr
    history, steps = read_history(run_dir), int(result.stdout.split()[0])
    assert (history.status, history.totals.step, list(history.totals.lost)) == (0, steps, ["start"])
    assert [sum(span.steps for span in spans) for spans in history.spans.values()] == [steps, steps]
    assert sum(span.data for span in history.spans[1]) >= 0.25 * steps
    # `slowest` is a second's mean, and up to four steps of 0.25 s end in the held one's second.
    assert max(span.stepping - 0.25 * span.timed for span in history.spans[0]) > 1
    assert max(span.slowest for span in history.spans[0]) > 0.25 + 1 / 5


@pytest.mark.slow
def test_hosts_that_share_a_directory_are_seen_together_and_warn_of_a_slow_rank(tmp_path, guard):
    with Hosts(tmp_path) as hosts:
        hosts.write(TRAINING)
        flags = "--run-dir", hosts.shared, "--stall-notice", 6
        first, second = hosts.start(2, *flags, command=["train.py", "compute"])
        first.wait_for(SLOW.format(1, "compute"), timeout=150)
        status = status_of(tmp_path, hosts.shared)
        assert [(rank["rank"], rank["host"]) for rank in status["ranks"]] == [(0, "host0"), (1, "host1")]
        assert status["waited_for"]["ranks"] == [1]
        assert "2 ranks on 2 hosts" in text_of(tmp_path, hosts.shared)
        (second.folder / "done").touch()
        for result in hosts.wait():
            assert result.status == 0 and result.stderr.count("steadily slower") == 1
            assert re.search(r"rank 1 on host1  computing  \S*train.py:12", result.stderr)
    history = read_history(hosts.shared / "hosts/host1")
    assert (history.hosts, list(history.spans)) == ({0: "host0", 1: "host1"}, [0, 1])
    assert [event.name for event in history.events].count("warning") == 1


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--transport", "gloo"), ("--observe",)])
def test_equal_ranks_with_too_few_cores_get_no_warning(instep, script, flags):
    training = script("""
        import os, time, torch, torch.distributed as dist
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
        until, done = time.monotonic() + 25, torch.zeros(1)
        while not done:
            model(torch.ones(2048, 512)).sum().backward()
            done += time.monotonic() > until
            dist.all_reduce(done)
    """)
    result = instep("run", "--nproc-per-node", 3, "--stall-notice", 6, *flags, training, timeout=200)
    assert result.status == 0 and "slower" not in result.stderr
    ranks = read_status(result.run_dir)["ranks"]
    assert all(rank["counts"] == "backward passes" and rank["step"] > 20 for rank in ranks)


UNEVEN_BY_DESIGN = {
    "validation": """
        for step in range(1, 361):
            time.sleep(0.02)
            dist.all_reduce(values)
            optimizer.step()
            time.sleep(1 if step % 30 == 0 and rank == 0 else 0)
    """,
    "pipeline": """
        for step in range(120):
            dist.recv(values, 0) if rank else None
            time.sleep(0.09 if rank else 0.03)
            dist.send(values, 1 - rank)
            None if rank else dist.recv(values, 1)
            optimizer.step()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNEVEN_BY_DESIGN)
def test_ranks_that_differ_by_design_get_no_warning(instep, script, name):
    start = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, values = dist.get_rank(), torch.zeros(1)
        optimizer = torch.optim.SGD([values], lr=1)"""
    training = script(start + UNEVEN_BY_DESIGN[name])
    result = instep("run", "--nproc-per-node", 2, "--stall-notice", 6, training, timeout=200)
    assert (result.status, result.stderr) == (0, "")
    waits = sorted(sum(span.peers for span in spans) for spans in read_history(result.run_dir).spans.values())
    assert waits[1] - waits[0] > 4


# Its ranks wait in `item()`. The last one is slow by its argument, and rests while `hold` exists.
ON_NCCL = """
    import os, sys, time, torch, torch.distributed as dist, nccl_like
    dist.init_process_group("nccl_like")
    odd, done = dist.get_rank() == 1, torch.zeros(1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    while not done.item():  # line 5
        time.sleep(float(sys.argv[1]) if odd else 0.1)  # line 6
        while odd and os.path.exists("hold"): time.sleep(0.05)
        optimizer.step()
        dist.all_reduce(done.fill_(os.path.exists("done")))
"""


def hold_and_check_the_wait(tmp_path, run_dir, hold):
    hold.touch()
    harness.eventually(lambda: ((read_status(run_dir)["waited_for"] or {}).get("seconds") or 0) > 3)
    shown = text_of(tmp_path, run_dir)
    assert re.search(r"The others have waited \S+ s for rank 1\.\nOn NCCL, the first", shown)
    assert re.search(r"all_reduce, \S+ s +\S*train.py:5", shown)
    hold.unlink()


@pytest.mark.slow
def test_waits_on_nccl_are_seen_and_its_slow_rank_is_named(start_instep, script, tmp_path, nccl_like):
    running = start_instep("run", "--nproc-per-node", 2, "--stall-notice", 6, script(ON_NCCL), 0.5)
    running.wait_for(SLOW.format(1, "compute"), timeout=150)
    fast, slow = (rank["shares"] for rank in read_status(running.run_dir)["ranks"])
    assert 0.25 < fast["peers"] < 0.8 and slow["peers"] < 0.2 and sum(fast.values()) == pytest.approx(1, 1e-3)
    hold_and_check_the_wait(tmp_path, running.run_dir, tmp_path / "hold")
    (tmp_path / "done").touch()
    assert "train.py:6" in running.wait().stderr
    assert "On NCCL, the first 50 ms" in harness.run_instep(tmp_path, "report", "-o", "-").stdout


@pytest.mark.slow
def test_standing_receive_on_nccl_is_no_wait(instep, script, nccl_like):
    training = script("""
        import time, torch, torch.distributed as dist, nccl_like
        dist.init_process_group("nccl_like")
        rank, side = dist.get_rank(), dist.new_group(backend="gloo")
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        order = dist.irecv(torch.zeros(1), 0, side) if rank else None
        for _ in range(30):
            time.sleep(0.4)
            optimizer.step()
            dist.all_reduce(total := torch.ones(1))
            total.item()
        order.wait() if rank else dist.send(torch.zeros(1), 1, side)
    """)
    result = instep("run", "--nproc-per-node", 2, "--stall-notice", 6, training, timeout=200)
    assert (result.status, result.stderr) == (0, "")
    assert sum(span.peers for span in read_history(result.run_dir).spans[1]) < 5


@pytest.mark.slow
def test_long_waits_on_nccl_are_seen_across_hosts_and_equal_ranks_do_not_wait(tmp_path, guard, nccl_like):
    with Hosts(tmp_path) as hosts:
        hosts.write(ON_NCCL)
        _, second = hosts.start(
            2, "--run-dir", hosts.shared, "--stall-notice", 6, command=["train.py", "0.1"]
        )
        run_dir = hosts.shared / "hosts/host0"
        harness.eventually(lambda: read_status(run_dir)["totals"]["step"] > 80, timeout=150)
        assert all(rank["shares"]["peers"] < 0.2 for rank in read_status(run_dir)["ranks"])
        hold_and_check_the_wait(tmp_path, run_dir, second.folder / "hold")
        (second.folder / "done").touch()
        assert all(result.status == 0 and "slower" not in result.stderr for result in hosts.wait())


@pytest.mark.slow
def test_watched_ranks_are_seen_and_a_suspended_run_is_called_stale(start_instep, script, tmp_path):
    command = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    running = start_instep("watch", *command, script(TRAINING), "neither")
    run_dir = harness.eventually(lambda: running.run_dir)
    harness.eventually(lambda: read_status(run_dir)["totals"]["step"] > 5, timeout=150)
    assert [rank["rank"] for rank in status_of(tmp_path, run_dir)["ranks"]] == [0, 1]
    pids = running.processes()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    top = harness.run_instep(tmp_path, "top", run_dir)
    assert top.status == 1 and "has run for" in top.stdout and "has written nothing for" in top.stdout
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    harness.eventually(lambda: read_status(run_dir)["state"] == "running")
    (tmp_path / "done").touch()
    check_healthy(running.wait())
    assert not events_of(run_dir, "warning")


@pytest.mark.slow
def test_counting_breaks_no_compiled_graph_and_adds_no_frame(instep, script):
    training = script("""
        import traceback, torch
        from torch._dynamo.utils import counters
        weight = torch.nn.Parameter(torch.ones(1))
        weight.grad = torch.ones(1)
        update = torch.compile(torch.optim.SGD([weight], lr=1).step, backend="eager")
        for _ in range(3): update()
        assert weight.item() == -2 and "count_update" not in str(counters)

        @torch.compile(backend="eager")
        def total(loader): return sum(batch.sum() for batch in loader)
        assert total(torch.utils.data.DataLoader(range(4), batch_size=2)) == 6
        try:
            next(iter(torch.utils.data.DataLoader([1], collate_fn=int)))
        except TypeError:
            assert "instep/rank" not in traceback.format_exc()
            print("raised")
    """)
    result = instep("run", training, timeout=200)
    assert (result.status, result.stdout) == (0, "raised\n"), result.stderr
    assert "waits_for_data" not in result.stderr
