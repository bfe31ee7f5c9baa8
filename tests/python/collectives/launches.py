"""Runs many cases in one launch, since starting the ranks costs more than most cases do."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

import harness
from cluster.hosts import Hosts

LAUNCH_SECONDS = 240
# A fault that ends every launch must not cost one launch for each case.
MAX_LAUNCHES = 4
SHOWN_FAULTS = 5


class Launches:
    """The cases for one transport and number of ranks. After a crash, a new launch runs the rest."""

    def __init__(self, folder: Path, transport: str, ranks: int, names: list[str]):
        self._folder, self._transport, self._ranks, self._names = folder, transport, ranks, names
        self._faults: dict[str, list[str]] = {}
        self._launches = 0

    def faults_of(self, name: str) -> list[str]:
        while name not in self._faults:
            if self._launches == MAX_LAUNCHES:
                return [f"not run: {MAX_LAUNCHES} launches ended early; see the first failures"]
            self._launches += 1
            self._launch([other for other in self._names if other not in self._faults])
        return self._faults[name]

    def _launch(self, names: list[str]) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "cases.json").write_text(json.dumps(names))
        results = self._run(folder)
        reports = _read_reports(folder)
        for name in names:
            faults = self._faults[name] = [
                f"rank {rank}: {fault}"
                for rank, report in sorted(reports[name].items())
                for fault in report["faults"][:SHOWN_FAULTS]
            ]
            silent = [rank for rank in range(self._ranks) if rank not in reports[name]]
            if silent:
                faults.append(f"ranks {silent} did not finish the case")
            if silent or any(report["raised"] for report in reports[name].values()):
                break
        else:
            if all(result.status == 0 and result.verdict is None for result in results):
                return
        faults += [f"the launch ended with status {it.status}:\n{it.stderr[-8000:]}" for it in results]

    def _run(self, folder: Path) -> list[harness.Result]:
        """The result of each host."""
        command = ("-m", "collectives.rank_main", self._transport, folder)
        variables, tests = _bytecode_cache(self._folder.parent / "bytecode"), Path(__file__).parent.parent
        if self._transport == "hosts":
            with Hosts(folder) as hosts:
                variables = {**variables, "PYTHONPATH": tests}
                hosts.start(2, ranks=self._ranks // 2, command=command, env=variables)
                return hosts.wait(LAUNCH_SECONDS)
        flags = ("--nproc-per-node", self._ranks, "--transport", self._transport)
        options = {"env": variables, "cwd": tests, "timeout": LAUNCH_SECONDS}
        return [harness.run_instep(folder, "run", *flags, *command, **options)]


def _bytecode_cache(folder: Path) -> harness.Variables:
    """Where torch is installed without bytecode, compiling it would be most of each rank's work."""
    if Path(torch.__spec__.cached).exists():
        return {}
    return {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": None}


def _read_reports(folder: Path) -> dict[str, dict[int, dict]]:
    reports = defaultdict(dict)
    for path in folder.glob("rank*.jsonl"):
        for line in path.read_text().splitlines():
            report = json.loads(line)
            reports[report["case"]][int(path.stem.removeprefix("rank"))] = report
    return reports
