"""Whatever ends a job, nothing of it is left. The harness checks that for processes."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from harness import environment, eventually
from launching.events import events_of

# A grandchild in a session of its own, a named semaphore, and a socket in a temporary folder.
UNTIDY = """
    import json, multiprocessing, multiprocessing.connection, os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lock = multiprocessing.get_context("spawn").Lock()
    listener = multiprocessing.connection.Listener()
    subprocess.run("setsid sleep 600 &", shell=True)
    files = ["/dev/shm/sem." + lock._semlock.name[1:], listener.address, os.path.dirname(listener.address)]
    print(json.dumps([os.getppid(), os.getpid(), os.environ.get("MASTER_PORT"), files]), "ready", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("command", "victim", "status"),
    [
        ("run", "instep", -9),
        ("run", "process group", -9),
        ("run", "supervisor", 137),
        ("run", "rank", 1),
        ("watch", "instep", -9),
        ("watch", "process group", -9),
        ("watch", "supervisor", 137),
    ],
)
def test_sigkill_leaves_no_process_port_or_file(start_instep, script, command, victim, status):
    run = start_instep(command, *([sys.executable] if command == "watch" else []), script(UNTIDY))
    run.wait_for("ready")
    supervisor, rank, port, files = json.loads(run.stdout.removesuffix(" ready\n"))
    assert all(map(os.path.exists, files))
    pids = {
        "instep": run.process.pid,
        "process group": -run.process.pid,
        "supervisor": supervisor,
        "rank": rank,
    }
    os.kill(pids[victim], signal.SIGKILL)
    eventually(lambda: not run.processes())
    assert run.wait().status == status
    if (command, victim) == ("watch", "process group"):
        os.unlink(files.pop(0))  # Python's tracker, which removes semaphores, was in that group
    assert not any(map(os.path.exists, files))
    if port:
        socket.create_server(("127.0.0.1", int(port))).close()


def test_hang_up_is_survived_under_nohup(start_instep, tmp_path):
    wait = "echo ready; until [ -e go ]; do sleep 0.02; done; echo done"
    run = start_instep(
        "run",
        "--no-python",
        "sh",
        "-c",
        wait,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    run.wait_for("ready")
    os.killpg(run.process.pid, signal.SIGHUP)
    (tmp_path / "go").touch()
    result = run.wait()
    assert (result.status, result.stdout) == (0, "ready\ndone\n")


def test_one_sigint_for_every_process_of_instep_is_not_taken_for_two(start_instep, script):
    train = script("""
        import os, time
        try:
            print(os.getppid(), "ready")
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(1)
            print("saved")
    """)
    run = start_instep("run", train)
    run.wait_for("ready")
    for pid in (run.process.pid, int(run.stdout.split()[0])):
        os.kill(pid, signal.SIGINT)
    assert run.wait().stdout.endswith("saved\n")


def test_closed_pipe_does_not_stop_training_and_the_loss_is_logged(start_instep, script, tmp_path):
    train = script("print('x' * 999_999); open('finished', 'w')")
    reader, writer = os.pipe()
    os.close(reader)
    result = start_instep("run", train, stdout=writer).wait()
    os.close(writer)
    assert result.status == 0 and (tmp_path / "finished").exists()
    assert [event["output_bytes"] for event in events_of(result.run_dir, "dropped")] == [1_000_000]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [("os.mkfifo(path)", "does not answer"), ("os.symlink('/dev/full', path)", "No space left")],
    ids=["stuck", "full"],
)
def test_bad_disk_holds_back_neither_the_verdict_nor_the_alert_nor_the_exit(
    instep, script, tmp_path, spoil, complaint
):
    train = script(f"""
        import os, sys
        path = "out/spoiled"
        {spoil}
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.replace(path, "out/events.jsonl")
        sys.exit(5)
    """)
    result = instep(
        "run", "--run-dir", "out", "--max-restarts", 1, "--on-verdict", "touch alerted; true", train
    )
    assert result.status == 1 and (tmp_path / "alerted").exists()
    assert result.stderr.count("instep: rank 0 exited with status 5") == 2 and complaint in result.stderr


def test_as_pid_1_it_takes_signals_and_waits_for_orphans(script, tmp_path, guard):
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a pid namespace")
    train = script("""
        import os, signal, subprocess, time
        orphan = subprocess.check_output("true & echo $!", shell=True, text=True).strip()
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, lambda *_: print("stopped") or os._exit(0))
        print(b"instep" in open("/proc/1/cmdline", "rb").read())
        os.kill(1, signal.SIGTERM)
        time.sleep(600)
    """)
    command = [*unshare, sys.executable, "-m", "instep", "run", train]
    result = subprocess.run(
        command, env=environment(tmp_path), cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "True\nstopped\n"), result.stderr


def test_verdict_comes_without_its_source_lines_where_they_cannot_be_read(instep, script):
    train = script("""
        import glob, os
        (archive,) = glob.glob("out/*/launch.tar")
        os.mkfifo("stuck")
        os.replace("stuck", archive)
        os.abort()
    """)
    result = instep("run", "--run-dir", "out", train)
    assert result.status == 1 and "killed by SIGABRT  train.py:5\n" in result.stderr
