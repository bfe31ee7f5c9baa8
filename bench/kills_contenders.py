"""Starts and stops kills_ranks.py under `instep run`, under torchrun, and with torchft."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from commands import BenchError, environment
from kills_log import RANKS
from python_contenders import free_port

_SCRIPT = Path(__file__).with_name("kills_ranks.py")


class Contender:
    """Owns the processes of one run, whose output goes to files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        raise NotImplementedError

    def after_kill(self, rank: int) -> None:
        """A launcher replaces its ranks itself."""

    def check(self) -> None:
        for name, process in self._processes.items():
            if (status := process.poll()) is not None:
                raise BenchError(f"{name} ended with status {status}:\n{self._last_output(name)}")

    def last_output(self) -> str:
        return "\n".join(f"{name}:\n{self._last_output(name)}" for name in self._processes)

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()  # each launcher then stops its own ranks
        for process in self._processes.values():
            try:
                process.wait(timeout=60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _last_output(self, name: str) -> str:
        return "\n".join((self.folder / f"{name}.log").read_text(errors="replace").splitlines()[-20:])

    def _launch(self, name: str, *arguments: object, **variables: str) -> None:
        common = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(self.folder)}
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment(common | variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _launch_ranks(self, name: str, *launcher: object) -> None:
        address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
        self._launch(name, "-m", *launcher, "--nproc-per-node", RANKS, *address, _SCRIPT, name, self.folder)


class Instep(Contender):
    def start(self) -> None:
        self._launch_ranks("instep", "instep", "run")


class Torchrun(Contender):
    def start(self) -> None:
        self._launch_ranks("torchrun", "torch.distributed.run", "--max-restarts", 1000)


class Torchft(Contender):
    def start(self) -> None:
        self._address = f"127.0.0.1:{free_port()}"
        self._launch(
            "lighthouse",
            *(Path(sys.executable).with_name("torchft_lighthouse"), "--bind", self._address),
            # A survivor waits until the dead replica's heartbeat is overdue, by default for 5 s. This is
            # three heartbeats.
            *("--min_replicas", 1, "--heartbeat_timeout_ms", 300, "--quorum_tick_ms", 20),
        )
        for rank in range(RANKS):
            self._launch_replica(rank)

    def after_kill(self, rank: int) -> None:
        """At once and with no launcher, which is faster than any scheduler would be."""
        self._processes[f"replica{rank}"].wait()
        self._launch_replica(rank)

    def _launch_replica(self, rank: int) -> None:
        variables = {"RANK": str(rank), "TORCHFT_LIGHTHOUSE": f"http://{self._address}"}
        self._launch(f"replica{rank}", _SCRIPT, "torchft", self.folder, **variables)
