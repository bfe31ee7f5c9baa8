"""Starts the hosts of one job as real `instep run` processes on loopback.

    hosts.write(SCRIPT)                       # train.py, on every host
    first, second = hosts.start(2, ranks=2)   # named host0 and host1; host0 coordinates
    second.wait_for("step 3")
    second.kill()
    results = hosts.wait()                    # of the hosts that were not killed

Each host has its own working directory and runs folder, so no disk is shared. For one that is, give all
hosts a path below `hosts.shared`.
"""

import contextlib
import json
import os
import random
import signal
import socket
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import harness


def free_port() -> int:
    """Below the ports of outgoing connections, one of which could take it before the coordinator does."""
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Host(harness.Running):
    def __init__(self, name: str, folder: Path, *args: object, **options: Any) -> None:
        self.name = name
        self.folder = folder  # its working directory
        self.killed = False
        self._frozen: list[int] = []
        super().__init__(folder.parent, *args, cwd=folder, **options)

    def freeze(self) -> None:
        """Stops every process of the host."""
        while fresh := [pid for pid in self.processes() if pid not in self._frozen]:
            self._frozen += fresh
            _signal_each(fresh, signal.SIGSTOP)

    def thaw(self) -> None:
        _signal_each(self._frozen[::-1], signal.SIGCONT)
        self._frozen = []

    def kill(self) -> None:
        """As a loss of power: no process of the host sees another die, or has time to tell anyone."""
        if self.process.poll() is None:
            self.killed = True
            self.freeze()
        super().kill()

    def events(self, name: str) -> list[dict[str, Any]]:
        """Those of this name that the host has logged so far."""
        log = self.run_dir and self.run_dir / "events.jsonl"
        lines = log.read_text().split("\n")[:-1] if log and log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]


class Hosts:
    address = "127.0.0.1"  # of host0

    def __init__(self, tmp_path: Path) -> None:
        self.shared = tmp_path / "shared"
        self.shared.mkdir()
        self.port = free_port()
        self.all: list[Host] = []  # since the last `start`
        self._root = tmp_path
        self._files: dict[str, str] = {}
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def __getitem__(self, index: int) -> Host:
        return self.all[index]

    def write(self, text: str, name: str = "train.py") -> None:
        """Gives the file to each host that starts from now on."""
        self._files[name] = textwrap.dedent(text)

    def folder(self, name: str) -> Path:
        """The working directory of the host of this name. It stays for a later launch."""
        path = self._root / name / "work"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def start(
        self,
        count: int,
        *flags: object,
        ranks: int = 1,
        nnodes: int | str | None = None,
        command: Sequence[object] = ("train.py",),
        env: harness.Variables | None = None,
    ) -> list[Host]:
        """Launches a job with `count` hosts. With `nnodes="MIN:MAX"` they meet by c10d, with no node ranks.

        It may be called again for a relaunch, in which each host has the disk of its earlier namesake.
        """
        self.all = []
        self._nnodes = str(nnodes or count)
        self._flags = ["--nnodes", self._nnodes, "--nproc-per-node", ranks, *flags]
        self._command, self._env = command, env or {}
        return [self.add() for _ in range(count)]

    def add(
        self,
        *flags: object,
        name: str | None = None,
        node_rank: int | None = None,
        env: harness.Variables | None = None,
        files: dict[str, str] | None = None,
    ) -> Host:
        """Starts one more host. `flags`, `env` and `files` take the place of the job's.

        The replacement for a host of a job of fixed size needs that host's `node_rank`.
        """
        number = len(self.all)
        name = name or f"host{number}"
        folder = self.folder(name)
        for file, text in (self._files | (files or {})).items():
            harness.write_script(folder, text, file)
        meeting: list[object] = ["--rdzv-endpoint", f"{self.address}:{self.port}"]
        variables = {}
        if ":" in self._nnodes:
            meeting += ["--rdzv-backend", "c10d"]
            # A variable, so that the test's own --rdzv-conf can be added to it.
            variables["INSTEP_RDZV_CONF"] = f"is_host={int(number == 0)},last_call_timeout=3"
        else:
            meeting += ["--node-rank", number if node_rank is None else node_rank]
        words = [str(word) for word in (*meeting, "--host-name", name, *self._flags, *flags)]
        while "--rdzv-conf" in words:
            at = words.index("--rdzv-conf")
            settings = [variables.get("INSTEP_RDZV_CONF", ""), words[at + 1]]
            variables["INSTEP_RDZV_CONF"] = ",".join(filter(None, settings))
            del words[at : at + 2]
        environment = {**variables, **self._env, **(env or {})}
        self.all.append(self.launch(name, "run", *words, *self._command, env=environment))
        return self.all[-1]

    def launch(self, name: str, *args: object, env: harness.Variables | None = None) -> Host:
        """Runs `instep ARGS` on the host of this name, and adds no flag."""
        host = Host(name, self.folder(name), *args, env=env, through=self._entrance(name))
        return self._held.enter_context(host)

    def wait(self, timeout: float = 90) -> list[harness.Result]:
        """The results of the hosts that were not killed, in the order in which they were started."""
        deadline = time.monotonic() + timeout
        return [host.wait(max(deadline - time.monotonic(), 1)) for host in self.all if not host.killed]

    def run(self, count: int, *flags: object, timeout: float = 90, **options: Any) -> list[harness.Result]:
        self.start(count, *flags, **options)
        return self.wait(timeout)

    def _entrance(self, name: str) -> Sequence[str]:
        return ()


def _signal_each(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
