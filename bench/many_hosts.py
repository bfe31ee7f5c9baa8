"""Simulates faults on up to 1,000 hosts of 8 ranks: a real coordinator, with a modelled network and ranks."""

import json
import os
from collections import defaultdict

from commands import output_of
from cpp_contenders import BUILD, ROOT
from report import Ceiling

TITLE = "Simulated: hosts of 8 ranks, with the real coordinator"
FEW, MANY = 250, 1000
FAULTS = {
    "mismatch": "one rank makes another call",
    "killed": "one rank is killed",
    "left": "half of the ranks leave",
    "cycle": "two halves wait for each other",
}
# Work that grew with the square of the hosts would give 4.
MOST_GROWTH = 1


def measure(launches: int) -> list[Ceiling]:
    output_of(["cmake", "-S", ROOT, "-B", BUILD, "-DCMAKE_BUILD_TYPE=Release", "-DINSTEP_BENCH=ON"])
    output_of(
        ["cmake", "--build", BUILD, "--parallel", len(os.sched_getaffinity(0)), "--target", "many_hosts"]
    )
    runs: dict[tuple[int, str], list[dict[str, float]]] = defaultdict(list)
    for hosts in (FEW, MANY) * launches:
        for run in map(json.loads, output_of([BUILD / "bench" / "many_hosts", hosts]).splitlines()):
            runs[hosts, run["fault"]].append(run)

    def growth(fault: str, figure: str) -> list[float]:
        pairs = zip(runs[FEW, fault], runs[MANY, fault], strict=True)
        return [(many[figure] / MANY) / (few[figure] / FEW) for few, many in pairs]

    per_host = f"coordinator's work for each host, {MANY:,} hosts against {FEW}"
    rows = [
        Ceiling(f"modelled time to the verdict, {MANY:,} hosts: {what}", "s", times, 2)
        for fault, what in FAULTS.items()
        if (times := [run["verdict"] for run in runs[MANY, fault]])
    ]
    rows += [
        Ceiling(f"{per_host}: {what}", "x", growth(fault, "work"), MOST_GROWTH)
        for fault, what in FAULTS.items()
    ]
    return [
        *rows,
        Ceiling(f"{per_host}: a healthy job", "x", growth("mismatch", "work_at_rest"), MOST_GROWTH),
    ]
