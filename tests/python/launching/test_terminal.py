"""Ctrl-C, Ctrl-Z and a hang-up, typed at a shell on a real terminal."""

import contextlib
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from harness import environment, eventually
from launching.events import events_of

INSTEP = f"{shlex.quote(sys.executable)} -m instep"
PROMPT = "prompt>"

TRAIN = """
    import os, signal, subprocess, sys, time
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"not yet\\n"))
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(f"pids {os.getppid()} {os.getpid()} {worker.pid} ready")
    while not os.path.exists("go"):
        time.sleep(0.02)
    worker.kill()
    print("read", input()) if "reads" in sys.argv else print("trained")
"""


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


class Shell:
    def __init__(self, tmp_path):
        def default_signals():
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
                signal.signal(number, signal.SIG_DFL)

        variables = environment(tmp_path, {"PS1": PROMPT, "TERM": "dumb", "HISTFILE": os.devnull})
        self.terminal = pexpect.spawn(
            "bash",
            ["--norc", "--noprofile"],
            env=variables,
            cwd=tmp_path,
            encoding="utf-8",
            timeout=60,
            preexec_fn=default_signals,
        )
        self.terminal.expect_exact(PROMPT)
        self.pids = []
        self._handles = []

    def start(self, command, ranks):
        self.terminal.sendline(command)
        for _ in range(ranks):
            self.terminal.expect(r"pids ([\d ]+) ready")
            self.pids += map(int, self.terminal.match[1].split())
        self._handles = [os.pidfd_open(pid) for pid in self.pids]

    def until_prompt(self):
        self.terminal.expect_exact(PROMPT)
        return self.terminal.before

    def status(self):
        self.terminal.sendline("echo status=$?")
        return int(re.findall(r"status=(\d+)", self.until_prompt())[-1])

    def states(self):
        return {state_of(pid) for pid in self.pids}

    def close(self):
        self.terminal.close(force=True)
        for handle in self._handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)


@pytest.fixture
def shell(tmp_path, script, guard):
    script(TRAIN)
    with contextlib.closing(Shell(tmp_path)) as opened:
        yield opened
        eventually(lambda: opened.states() == {"Z"})


def test_ctrl_c_gives_one_line(shell):
    shell.start(f"{INSTEP} run --nproc-per-node 2 train.py", 2)
    shell.terminal.sendintr()
    assert (
        shell.until_prompt().replace("^C", "").strip()
        == "instep: SIGINT: stopping the ranks; press Ctrl-C again to kill them"
    )
    assert shell.status() == 130


def test_second_ctrl_c_kills(shell):
    shell.start(f"{INSTEP} run --shutdown-timeout 600 train.py stubborn", 1)
    shell.terminal.sendintr()
    shell.terminal.expect_exact("not yet")
    shell.terminal.sendintr()
    shell.until_prompt()
    assert shell.status() == 130


@pytest.mark.parametrize(
    "command", ["run train.py", f"watch {shlex.quote(sys.executable)} train.py reads"], ids=["run", "watch"]
)
def test_ctrl_z_suspends_the_whole_job_and_fg_resumes_it(shell, tmp_path, command):
    shell.start(f"{INSTEP} {command}", 1)
    for _ in range(2):
        shell.terminal.sendcontrol("z")
        assert "Stopped" in shell.until_prompt()
        eventually(lambda: shell.states() == {"T"})
        shell.terminal.sendline("fg")
        eventually(lambda: "T" not in shell.states())
    (tmp_path / "go").touch()
    if "reads" in command:
        shell.terminal.sendline("typed")
    assert ("read typed" if "reads" in command else "trained") in shell.until_prompt()
    assert shell.status() == 0


def test_suspended_job_that_is_killed_leaves_nothing(shell):
    shell.start(f"{INSTEP} run train.py", 1)
    shell.terminal.sendcontrol("z")
    shell.until_prompt()
    shell.terminal.sendline("kill -9 %1")


@pytest.mark.parametrize(
    "command",
    ["{} run --run-dir out train.py", "exec {} watch --run-dir out {} train.py"],
    ids=["run", "watch as leader"],
)
def test_hang_up_stops_the_job(shell, tmp_path, command):
    shell.start(command.format(INSTEP, shlex.quote(sys.executable)), 1)
    shell.terminal.ptyproc.fileobj.close()
    assert eventually(lambda: events_of(tmp_path / "out", "ended"))[0]["status"] == 128 + signal.SIGHUP


def test_job_under_nohup_outlives_its_terminal(shell, tmp_path):
    shell.start(f"nohup {INSTEP} run --run-dir out train.py 2>&1 | cat", 1)
    shell.terminal.ptyproc.fileobj.close()
    eventually(lambda: not shell.terminal.isalive())
    (tmp_path / "go").touch()
    assert eventually(lambda: events_of(tmp_path / "out", "ended"))[0]["status"] == 0


def test_ctrl_z_is_undone_where_no_shell_could_resume_the_job(shell, tmp_path):
    shell.start(f"exec {INSTEP} watch {shlex.quote(sys.executable)} train.py", 1)
    shell.terminal.sendcontrol("z")
    shell.terminal.expect_exact("^Z")
    (tmp_path / "go").touch()
    shell.terminal.expect_exact("trained")
