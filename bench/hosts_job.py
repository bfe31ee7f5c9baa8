"""What `instep.Job` adds to a step across hosts, against one small collective."""

import json
import tempfile
from pathlib import Path

from hosts import launch
from report import Ceiling, Speedup, Table


def measure(launches: int, seconds: float) -> dict[str, Table]:
    count = Ceiling("exchanges between the hosts in the median step", "a step", [], 1)
    time = Speedup("all that a Job adds to a step", "one all_reduce of 4 B on Gloo", [], [], 1)
    for _ in range(launches):
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.json")
            launch("instep", Path(folder), "hosts_job_ranks.py", results, seconds)
            figures = json.loads(results.read_text())
        count.ours.append(figures["messages"])
        time.ours.append(figures["added"])
        time.theirs.append(figures["collective"])
    return {
        "Job, two hosts of two ranks on loopback: collectives": [count],
        "Job, two hosts of two ranks on loopback: time": [time],
    }
