"""Starts ranks.py under torchrun and under `instep run`, with the same flags."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

from commands import output_of
from machine import two_cores

LAUNCHERS = {"Gloo": ["torch.distributed.run"], "instep": ["instep", "run"]}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(
    contender: str, ranks: int, figures: list[str], seconds: float, script: str = "ranks.py"
) -> dict[str, float]:
    """More than two ranks are confined to two cores."""
    cpus = two_cores() if ranks > 2 else os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        output_of(
            [
                *(sys.executable, "-m", *LAUNCHERS[contender], "--nproc-per-node", ranks),
                *("--master-addr", "127.0.0.1", "--master-port", free_port()),
                *(Path(__file__).with_name(script), results, seconds, *figures),
            ],
            {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": folder},
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        )
        return json.loads(results.read_text())
