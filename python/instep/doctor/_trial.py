"""Runs a real all_reduce on two ranks, as `instep run` would for the user."""

import contextlib
import json
import time
from pathlib import Path

from instep.doctor._children import Ending, run_python
from instep.doctor._finding import Finding

# In order. The first is where a rank is before it has noted any.
_STAGES = {
    "starting": "importing torch",
    "joining": "making the group",
    "reducing": "in all_reduce",
    "leaving": "destroying the group",
}
_REMEDIES = {
    "starting": "Two ranks need more memory or time than they got. Free some, or give a longer --time-limit.",
    "joining": "Ranks must reach each other by TCP on this host. Check the firewall, and that `lo` is up; "
    "GLOO_SOCKET_IFNAME=lo avoids the other interfaces.",
    "gloo": "Mend what is marked above, and look for what stops or changes Python here: LD_PRELOAD, "
    "sitecustomize.py, a sandbox. `instep run --transport gloo` avoids shared memory.",
    "nccl": "Run this again with NCCL_DEBUG=INFO NCCL_DEBUG_FILE=nccl-%p.log. If NCCL_P2P_DISABLE=1 helps, "
    "turn off PCI ACS or the IOMMU; if NCCL_SOCKET_IFNAME=lo does, name the right interface there.",
}


def check_all_reduce(backend: str, parent: Path, limit: float) -> Finding:
    folder = parent / backend
    folder.mkdir()
    flags = ["--standalone", "--nproc-per-node=2", "--no-freeze", "--shutdown-timeout=2"]
    program = ["-m", "instep.doctor._rank", backend, str(folder)]
    began = time.monotonic()
    # A runs folder of its own, so that this does not become the user's latest run.
    ending = run_python(
        ["-m", "instep", "run", *flags, f"--run-dir={folder / 'run'}", *program],
        folder,
        limit,
        {"XDG_STATE_HOME": str(folder)},
    )
    reached = [stage for stage in _STAGES if all((folder / f"{stage}-{rank}").exists() for rank in (0, 1))]
    stage = ["starting", *reached][-1]
    if ending.status == 0 and stage == "leaving":
        seconds = time.monotonic() - began
        return Finding("ok", f"two ranks started, added up 4 MiB correctly and ended in {seconds:.1f} s")
    is_general = stage == "starting" or (stage == "joining" and backend == "gloo")
    if ending.status is None:
        text = f"two ranks were still {_STAGES[stage]} after {limit:g} s"
    else:
        text = f"two ranks failed while {_STAGES[stage]}: {_cause(folder, ending)}"
    return Finding("FAIL", text, _REMEDIES[stage if is_general else backend])


def _cause(folder: Path, ending: Ending) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(json.loads((folder / "run" / "verdict.json").read_bytes())["summary"])
    return ending.last_words
