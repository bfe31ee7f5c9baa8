"""`instep.DataLoader` beside the loaders of torch, torchdata and SPDL."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from commands import output_of
from report import Ceiling, Speedup, Table

CONTENDERS = [
    *("instep", "torch", "torchdata, StatefulDataLoader", "torchdata, threads"),
    *("SPDL, processes", "SPDL, threads"),
]
_SCRIPT = Path(__file__).with_name("loader_contenders.py")
_KINDS = {
    "images": "3x224x224 floats",
    "rows": "224 floats",
    "dicts": "dicts of 20 such rows",
    "jpeg": "JPEG",
}
# Two workers with two batches each, and the two that a loop holds while it takes the next.
_MOST_BATCHES_IN_THE_RING = 2 * 2 + 2


def measure(turns: Iterable[str], seconds: float) -> dict[str, Table]:
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for contender in turns:
        for name, value in json.loads(output_of([sys.executable, _SCRIPT, contender, 5 * seconds])).items():
            samples[contender, name].append(value)

    def against(library: str, name: str, what: str, target: float) -> Speedup:
        variants = [it for it in CONTENDERS if it.partition(",")[0] == library]
        peer = min(variants, key=lambda variant: statistics.median(samples[variant, name]))
        return Speedup(what, peer, samples[peer, name], samples["instep", name], target)

    speeds = [
        against(library, name, what, 4 if library == "torch" and name != "jpeg" else 1)
        for name, what in _KINDS.items()
        for library in ("torch", "torchdata", "SPDL")
    ]
    ring = samples["instep", "ring"]
    return {
        "A batch of 32 from a loader with two workers, against each library's fastest variant": [
            *speeds,
            against("torch", "epoch", "from one epoch's last batch to the next one's first", 5),
        ],
        "The loader's memory": [
            Ceiling("growth over 100,000 batches", "MiB", samples["instep", "growth"], 1),
            Ceiling("shared memory, with images", "batches", ring, _MOST_BATCHES_IN_THE_RING + 0.1),
        ],
    }
