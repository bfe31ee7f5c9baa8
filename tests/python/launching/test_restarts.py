"""--max-restarts."""

import json
import os
import resource
import signal

import pytest

from harness import eventually
from launching.events import events_of, starts_of

TWO = ["--nproc-per-node", 2]


def test_failed_job_starts_again_with_the_attempts_number_and_logs(instep, script):
    train = script("""
        import os, sys, time
        rank, attempt = os.environ["RANK"], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print(attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"], os.environ["INSTEP_RUN_ID"])
        if attempt == 2:
            print(os.environ["TORCHELASTIC_ERROR_FILE"], file=sys.stderr)
        elif rank == "0":
            time.sleep(600)
        else:
            sys.exit(3) if attempt else os.kill(os.getpid(), 9)
    """)
    result = instep("run", *TWO, "--max-restarts", 5, "--redirects", 1, train)
    assert result.status == 0, result.stderr
    (logs,) = result.run_dir.glob("logs/*/")
    printed = [(logs / f"attempt_{attempt}/1/stdout.log").read_text() for attempt in range(3)]
    assert printed == [f"{attempt} 5 {result.run_dir.name}\n" for attempt in range(3)]
    assert f"{logs}/attempt_2/1/error.json" in result.stderr
    assert [event["kind"] for event in events_of(result.run_dir, "verdict")] == ["killed", "exception"]
    assert "went on after this verdict" in instep("explain").stdout
    assert (
        result.stderr.index("SIGKILL")
        < result.stderr.index("restart 1 of 5")
        < result.stderr.index("status 3")
    )


def test_job_that_keeps_failing_ends_in_its_last_verdict(instep):
    result = instep("run", "--no-python", "sh", "-c", "echo try; exit 4", env={"PET_MAX_RESTARTS": "2"})
    assert (result.status, result.stdout) == (1, "try\n" * 3)
    assert "no restart will follow, since --max-restarts is 2" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("  Stacks and logs")


def test_nothing_of_one_attempt_is_left_for_the_next(instep):
    leave_and_look = "flock -n lock true || exit 0; setsid flock lock sh -c 'touch held; sleep 600' & "
    wait_and_fail = "until rm held 2>/dev/null; do sleep 0.01; done; echo free; exit 1"
    result = instep("run", "--max-restarts", 2, "--no-python", "sh", "-c", leave_and_look + wait_and_fail)
    assert (result.status, result.stdout) == (1, "free\n" * 3)


def test_every_attempt_has_the_users_limit_of_files(instep):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    command = ["run", "--max-restarts", 1, "--no-python", "sh", "-c", "ulimit -n; exit 1"]
    result = instep(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard)))
    assert result.stdout == "200\n200\n"


def test_watch_runs_its_command_again_only_when_asked(instep):
    command = ["sh", "-c", "echo try; exit 7"]
    assert instep("watch", *command).stdout == "try\n"
    result = instep("watch", "--max-restarts", 1, *command)
    assert (result.status, result.stdout) == (7, "try\ntry\n")


@pytest.mark.parametrize("command", [["run", "--no-python"], ["watch"]], ids=["run", "watch"])
def test_job_that_is_told_to_stop_is_not_restarted(start_instep, command):
    run = start_instep(*command, "--max-restarts", 3, "sh", "-c", "echo ready; exec sleep 600")
    run.wait_for("ready")
    run.process.terminate()
    result = run.wait()
    assert (result.status, result.stdout) == (128 + signal.SIGTERM, "ready\n")


def test_cold_restart_has_each_ranks_first_seeds_and_children_do_not(instep, script):
    train = script("""
        import os, random, subprocess, sys
        draw = "import random; print(random.random())"
        child = subprocess.run([sys.executable, "-c", draw], capture_output=True, text=True).stdout.strip()
        name = os.environ["RANK"] + os.environ["TORCHELASTIC_RESTART_COUNT"]
        open(f"part{name}", "w").write(f"{random.random()} {child}")
        os.rename(f"part{name}", f"drawn{name}")
        while not (os.path.exists(f"drawn0{name[1]}") and os.path.exists(f"drawn1{name[1]}")):
            os.sched_yield()
        sys.exit(name == "10")
    """)
    assert instep("run", *TWO, "--max-restarts", 1, "--no-warm", train).status == 0
    own, childs = zip(
        *(train.with_name(f"drawn{it}").read_text().split() for it in ("00", "01", "10", "11")), strict=True
    )
    assert own[0] == own[1] != own[2] == own[3]
    assert len({*own, *childs}) == 6


FORKED_AS_COLD = """
    import os
    os.environ["OMP_NUM_THREADS"] = "2"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    import atexit, json, random, signal, sys, threading
    forked = "torch" in sys.modules
    import numpy, torch, torch.distributed as dist
    import plain, helper

    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    facts = {
        "draws": [torch.rand(1).item(), numpy.random.rand(), random.random()],
        "main": [sys.argv, sys.path, __name__, __file__, sys.modules["__main__"].__dict__ is globals()],
        "globals": sorted(name for name in globals() if name.startswith("__")),
        "threads": [torch.get_num_threads(), threading.main_thread().native_id == os.getpid()],
        "signals": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "session": os.getsid(0) == os.getpid(),
        "expendable": open("/proc/self/oom_score_adj").read(),
        "parent": os.getppid(),
        "stdin": os.readlink("/proc/self/fd/0"),
        "files": len(os.listdir("/proc/self/fd")),
        "cuda": [torch.cuda.is_initialized(), os.environ["CUDA_VISIBLE_DEVICES"]],
        "variables": {it: os.environ[it] for it in os.environ if not it.startswith(("TORCHELASTIC", "_"))},
        "helper": helper.VALUE,
    }
    open(f"facts-{rank}-{attempt}", "w").write(json.dumps([facts, forked, plain.PID != os.getpid()]))
    atexit.register(lambda: open(f"exited-{rank}-{attempt}", "w").close())

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assert store.add(f"visits of {rank}", 1) == 1
    store.wait([f"visits of {1 - rank}"])
    if (rank, attempt) == (1, 0):
        os.kill(os.getpid(), 9)
    dist.init_process_group("gloo")
    dist.barrier()
    if (rank, attempt) == (1, 1):
        raise ValueError("second try")
    try:
        dist.all_reduce(torch.ones(1 + rank))
    finally:
        open(f"finally-{rank}-{attempt}", "w").close()
"""


def test_forked_rank_is_as_a_cold_one_and_each_attempt_has_a_fresh_store(start_instep, script, tmp_path):
    script("import os; PID = os.getpid(); os.environ['SET_BY_PLAIN'] = '1'", "site-packages/plain.py")
    helper = script("VALUE = 'at launch'", "helper.py")
    train = script(FORKED_AS_COLD)
    flags = [*TWO, "--max-restarts", 9, train, "--rank=${local_rank}"]
    run = start_instep("run", *flags, env={"PYTHONPATH": tmp_path / "site-packages"})
    eventually(lambda: run.run_dir and (run.run_dir / "events.jsonl").exists())
    helper.write_text("VALUE = 'edited'")
    result = run.wait(100)

    assert starts_of(result.run_dir) == ["cold", "warm", "warm"], result.stderr
    verdicts = events_of(result.run_dir, "verdict")
    assert [verdict["kind"] for verdict in verdicts] == ["killed", "exception", "mismatch"]
    assert result.status == 1 and "a mismatch would only happen again" in result.stderr
    seen = [
        [json.loads((tmp_path / f"facts-{rank}-{it}").read_text()) for it in range(3)] for rank in range(2)
    ]
    for (cold, *cold_marks), *later in seen:
        assert cold_marks == [False, False]
        assert later == [[cold, True, True]] * 2
        assert (cold["threads"], cold["helper"], cold["expendable"]) == ([2, True], "at launch", "1000\n")
    assert not set(seen[0][0][0]["draws"]) & set(seen[1][0][0]["draws"])
    assert all((tmp_path / name).exists() for name in ("exited-0-1", "exited-1-1", "finally-0-1"))
    traceback = result.stderr.partition("Traceback (most recent call last):\n")[2]
    assert traceback.startswith(f'[rank1]:   File "{train}"'), result.stderr


def test_what_cannot_be_imported_ahead_is_imported_by_the_rank(instep, script, tmp_path):
    script("import os; RANK = os.environ.get('RANK')", "site-packages/rank_reader.py")
    script("", "project/__init__.py")
    script(
        """
        import os, sys, time
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        os.environ["OMP_NUM_THREADS"] = "2" if attempt == 2 else "1"
        forked = "torch" in sys.modules
        import torch, rank_reader
        assert sys.argv == [__file__, "x"]
        print(attempt, forked, rank_reader.RANK, torch.get_num_threads(), __spec__.name)
        sys.exit(attempt < 2)
        """,
        "project/train.py",
    )
    variables = {"PYTHONPATH": tmp_path / "site-packages"}
    result = instep("run", "--max-restarts", 2, "-m", "project.train", "x", env=variables, timeout=100)
    assert result.stdout.splitlines() == [
        "0 False 0 1 project.train",
        "1 True 0 1 project.train",
        "2 False 0 2 project.train",
    ], result.stderr


def test_job_whose_warm_parent_was_killed_restarts_cold(start_instep, script, tmp_path):
    train = script("""
        import os, sys, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    run = start_instep("run", "--max-restarts", 1, train)
    (parent,) = eventually(lambda: [pid for pid, words in run.processes().items() if "warm/_entry" in words])
    os.kill(parent, signal.SIGKILL)
    (tmp_path / "go").touch()
    result = run.wait()
    assert result.status == 0 and "ranks start cold: the warm parent has ended" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "starts"),
    [(["--run-path", "app/__main__.py"], "warm"), (["app"], "warm"), (["--no-warm", "app"], "cold")],
    ids=["run-path", "folder", "no-warm"],
)
def test_each_kind_of_program_restarts_as_it_started(instep, script, flags, starts):
    text = """
        import os, sys, torch
        print(sys.argv, sys.path, __name__, __file__, torch.initial_seed())
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "2"
    """
    script(text, "app/__main__.py")
    result = instep("run", "--max-restarts", 1, *flags, "x", timeout=100)
    first, second = result.stdout.splitlines()
    assert first == second and starts_of(result.run_dir) == ["cold", starts]
    assert result.verdict["summary"] == "rank 0 raised AssertionError"


@pytest.mark.slow
def test_forked_rank_shuts_down_as_quietly_as_a_cold_one(instep, script):
    train = script("""
        import os, sys, torch
        torch.optim.SGD([torch.ones(1)]).step()
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    result = instep("run", "--max-restarts", 1, train, timeout=100)
    assert starts_of(result.run_dir) == ["cold", "warm"]
    assert result.stderr.endswith("restart 1 of 1\n")
