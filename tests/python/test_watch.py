"""`instep watch` finds ranks that another program starts."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment
from verdicts import START, check_healthy, check_verdict, free_port

# Ranks are forked, so that many groups cost one import of torch.
FORKING = """
        import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
        def enter(rank, port, body):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            body(rank)
        def start(port, body, join=True):
            return mp.start_processes(enter, (port, body), nprocs=2, join=join, start_method="fork")
        def healthy(rank):
            assert "instep-group" in open("/proc/self/maps").read()
            for _ in range(10):
                total = torch.tensor(float(os.getppid()))
                dist.all_reduce(total)
                assert total == 2 * os.getppid()
                time.sleep(0.4 if "SLOW" in os.environ else 0)
        def mismatched(rank):
            dist.all_reduce(torch.ones(1 + rank))
"""


def test_verdict_stops_one_group_and_leaves_the_others_alone(instep, script):
    port = free_port()
    path = script(f"""{FORKING}
        os.environ["SLOW"] = "1"
        beside = start({free_port()}, healthy, join=False)
        del os.environ["SLOW"]
        try:
            start({port}, mismatched)
        except mp.ProcessRaisedException as error:
            print("usual failure", "DistBackendError" in str(error))
        start({port}, healthy)
        while not beside.join():
            pass
    """)
    result = instep("watch", sys.executable, path)
    assert (result.status, result.verdict["kind"]) == (0, "mismatch"), result.stderr
    assert "usual failure True" in result.stdout


def test_command_that_swallows_its_last_groups_failure_still_fails(instep, script):
    path = script(f"""{FORKING}
        def raising(rank):
            if rank == 1:
                raise ValueError("no data")  # rank 1 raises here
            dist.barrier()
        try:
            start({free_port()}, raising)
        except mp.ProcessRaisedException:
            pass
    """)
    check_verdict(instep("watch", sys.executable, path), path, "exception", [1])


def test_workers_that_their_parent_ends_are_no_fault(instep, script):
    path = script(f"""{FORKING}
        def resting(rank):
            dist.barrier()
            open(f"ready{{rank}}", "w").close()
            time.sleep(60)
        workers = start({free_port()}, resting, join=False).processes
        while not (os.path.exists("ready0") and os.path.exists("ready1")):
            time.sleep(0.05)
        for worker in workers:
            worker.terminate()
            worker.join()
        time.sleep(0.5)
    """)
    check_healthy(instep("watch", sys.executable, path))


def test_ranks_of_torchrun_are_found(instep, script):
    path = script(f"""
        {START}
        dist.barrier()
        if rank == 1:
            os.abort()  # rank 1 dies here
        dist.barrier()
    """)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    result = instep("watch", *torchrun, "--master-addr", "127.0.0.1", "--master-port", free_port(), path)
    check_verdict(result, path, "killed", [1])


def test_installing_instep_changes_nothing_outside_its_commands(tmp_path):
    program = """if True:
        import sys, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert "instep._core" not in sys.modules and "libinstep" not in open("/proc/self/maps").read()
        assert sys.exit.__class__ is len.__class__
    """
    subprocess.run([sys.executable, "-c", program], env=environment(tmp_path), check=True, timeout=60)


def test_ranks_are_found_where_python_does_not_read_the_pth_file(instep, script):
    # The file does nothing without the variable, so only torch's entry point can start instep.
    path = script(f"""
        import os, sys
        assert "instep.rank._boot" not in sys.modules
        os.environ["_INSTEP_SUPERVISOR"] = os.environ["HIDDEN"]
        {FORKING}
        start({free_port()}, mismatched)
    """)
    hide = 'export HIDDEN="$_INSTEP_SUPERVISOR"; unset _INSTEP_SUPERVISOR; "$@"'
    check_verdict(instep("watch", "sh", "-c", hide, "sh", sys.executable, path), path, "mismatch", [])


def test_signal_that_the_command_survives_does_not_silence_the_judge(instep, script):
    path = script(f"""{FORKING}
        import signal
        signal.signal(signal.SIGHUP, lambda *_: None)
        supervisor = os.getppid()
        def deadlocked(rank):
            os.kill(supervisor, signal.SIGHUP)
            dist.recv(torch.ones(1), 1 - rank)  # rank 0 waits here  # rank 1 waits here
        start({free_port()}, deadlocked)
    """)
    check_verdict(instep("watch", sys.executable, path), path, "mismatch", [])


@pytest.mark.parametrize(
    ("transport", "first_seed", "count"),
    [
        ("auto", 0, 35),
        ("gloo", 75, 15),
        pytest.param("auto", 35, 40, marks=pytest.mark.slow),
        pytest.param("gloo", 90, 10, marks=pytest.mark.slow),
    ],
)
def test_random_correct_programs_get_no_verdict_on_a_crowded_machine(instep, transport, first_seed, count):
    programs = Path(__file__).with_name("random_programs.py")
    command = (sys.executable, programs, first_seed, count)
    result = instep("watch", "--transport", transport, *command, env={"OMP_NUM_THREADS": "1"}, timeout=230)
    check_healthy(result)
    assert result.stdout.count("finished") == count
