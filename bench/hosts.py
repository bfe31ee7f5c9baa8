"""Two hosts of two ranks, on loopback: all_reduce against stock Gloo, and the time to a verdict."""

import json
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import BenchError, output_of
from python_contenders import LAUNCHERS, free_port
from report import Ceiling, Speedup, Table, size_name

CONTENDERS = tuple(LAUNCHERS)
_HOSTS, _RANKS = 2, 2
# The smaller sizes must only not be slower.
_TARGETS = {4: 1, 2**20: 1, 25 * 2**20: 1.5}


def launch(contender: str, folder: Path, script: str, *arguments: object, status: int = 0) -> None:
    """Runs `script` on every host. Under instep, the run directories are below `folder`."""
    port = free_port()

    def run_host(number: int) -> None:
        name = f"host{number}"
        own_flags = ("--host-name", name, "--run-dir", folder / name) if contender == "instep" else ()
        output_of(
            [
                *(sys.executable, "-m", *LAUNCHERS[contender], *own_flags),
                *("--nnodes", _HOSTS, "--node-rank", number, "--nproc-per-node", _RANKS),
                *("--master-addr", "127.0.0.1", "--master-port", port),
                *(Path(__file__).with_name(script), *arguments),
            ],
            {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(folder)},
            status=status,
        )

    with ThreadPoolExecutor(_HOSTS) as pool:
        list(pool.map(run_host, range(_HOSTS)))


def _seconds_of_all_reduce(contender: str, seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        results, figures = Path(folder, "results.json"), [f"all_reduce:{size}" for size in _TARGETS]
        launch(contender, Path(folder), "ranks.py", results, seconds, *figures)
        return list(json.loads(results.read_text()).values())


def _seconds_to_verdict() -> float:
    """Until the last host has it."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        launch("instep", Path(folder), "supervised_ranks.py", results, 0, "mismatch_of_hosts", status=1)
        verdicts = list(Path(folder).glob("*/hosts/*/verdict.json"))
        kinds = [json.loads(verdict.read_text())["kind"] for verdict in verdicts]
        if kinds != ["mismatch"] * _HOSTS:
            raise BenchError(f"the mismatch planted across {_HOSTS} hosts got the verdicts {kinds}")
        provable = json.loads(results.read_text())["provable"]
        return max(verdict.stat().st_mtime for verdict in verdicts) - provable


def measure(turns: Iterable[str], seconds: float) -> dict[str, Table]:
    rows = [
        Speedup(f"all_reduce, {size_name(size)}", "Gloo", [], [], target) for size, target in _TARGETS.items()
    ]
    verdict = Ceiling("from a mismatch between the hosts to its verdict on both", "s", [], 1)
    for contender in turns:
        for row, value in zip(rows, _seconds_of_all_reduce(contender, seconds), strict=True):
            (row.ours if contender == "instep" else row.theirs).append(value)
        if contender == "instep":
            verdict.ours.append(_seconds_to_verdict())
    return {
        "float32 all_reduce from Python, two hosts of two ranks on loopback": rows,
        "A verdict across two hosts of two ranks on loopback": [verdict],
    }
