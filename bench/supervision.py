"""What the guard and the supervisor cost, and how soon a verdict comes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import BenchError, output_of
from python_contenders import launch
from report import Ceiling

TITLE = "The guard and the supervisor"
_SCRIPT = "supervised_ranks.py"


def _seconds_added_to_a_call(seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        first, second = f"{folder}/first", f"{folder}/second"
        os.mkfifo(first)
        os.mkfifo(second)
        with open(first, "r+b", buffering=0) as turn, open(second, "r+b", buffering=0):
            turn.write(b".")
            stock = pool.submit(launch, "Gloo", 1, ["call", first, second], seconds, _SCRIPT)
            guarded = launch("instep", 1, ["call", second, first], seconds, _SCRIPT)
            return statistics.median(guarded[batch] - took for batch, took in stock.result().items())


def _seconds_to_verdict_and_to_end() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        results, verdict = Path(folder, "results.json"), Path(folder, "run", "verdict.json")
        flags = ["--nproc-per-node", "2", "--run-dir", str(verdict.parent)]
        script = [str(Path(__file__).with_name(_SCRIPT)), str(results), "0", "mismatch"]
        command = ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "instep", "run", *flags, *script]
        run = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
        ended = time.time()
        if not verdict.exists():
            raise BenchError(f"the planted mismatch got no verdict:\n{run.stderr}")
        provable = json.loads(results.read_text())["provable"]
        return verdict.stat().st_mtime - provable, ended - provable


def _gpu_step(launches: int, seconds: float) -> list[Ceiling]:
    gpus = int(output_of([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]))
    if gpus == 0:
        print("There is no GPU, so the guard's cost to a GPU step is not measured.", file=sys.stderr)
        return []
    ranks = min(gpus, 2)
    row = Ceiling(f"added to a DDP step on NCCL, against torchrun, {ranks} GPU(s)", "%", [], 0.5)
    for number in range(launches):
        order = ("Gloo", "instep")[:: -1 if number % 2 else 1]
        times = {name: launch(name, ranks, ["step"], seconds, _SCRIPT)["step"] for name in order}
        row.ours.append((times["instep"] / times["Gloo"] - 1) * 100)
    return [row]


def measure(launches: int, seconds: float) -> list[Ceiling]:
    call = Ceiling("added to a call, against torchrun, on a backend that does nothing", "µs", [], 3)
    verdict = Ceiling("from a mismatch to its verdict", "s", [], 0.5)
    gone = Ceiling("until all processes are gone, with a rank that swallows the error", "s", [], 3)
    cpu = Ceiling("an idle supervisor's CPU", "% of a core", [], 1)
    memory = Ceiling("an idle supervisor's memory, with its keeper's", "MiB", [], 60)
    growth = Ceiling("its growth, with the journals, over half a million calls", "MiB", [], 1)
    for _ in range(launches):
        call.ours.append(_seconds_added_to_a_call(seconds) * 1e6)
        for row, value in zip((verdict, gone), _seconds_to_verdict_and_to_end(), strict=True):
            row.ours.append(value)
        idle = launch("instep", 2, ["idle"], seconds, _SCRIPT)
        cpu.ours.append(idle["cpu"] * 100)
        memory.ours.append(idle["memory"] / 2**20)
        growth.ours.append(launch("instep", 2, ["growth"], seconds, _SCRIPT)["growth"] / 2**20)
    return [call, *_gpu_step(launches, seconds), verdict, gone, cpu, memory, growth]
