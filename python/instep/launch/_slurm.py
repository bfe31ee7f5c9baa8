"""What Slurm's variables say of the job and the step that this process is in."""

import itertools
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from instep.launch._messages import UsageError
from instep.rank._boot import SUPERVISOR_VARIABLE

# Slurm numbers its own steps from here on: the batch script's, and the shell of salloc.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that the kernel gives to outgoing connections, and below torchrun's.
_PORTS = range(20000, 29000)
_MOST_NODES = 1 << 20


@dataclass(frozen=True)
class Job:
    id: str
    restarts: int


@dataclass(frozen=True)
class Step:
    """One `srun`."""

    job: Job
    id: int
    first_node: str
    nodes: int
    tasks: int
    place: int  # of this task; 0 is on the first node

    @property
    def port(self) -> int:
        # Steps of a job may share a node, so they get neighbouring ports, which cannot be equal.
        return _PORTS[(zlib.crc32(f"{self.job.id} {self.job.restarts}".encode()) + self.id) % len(_PORTS)]


def current_job() -> Job | None:
    """None also inside another run, which is the one that Slurm started."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if not job_id.isdecimal() or SUPERVISOR_VARIABLE in os.environ:
        return None
    return Job(job_id, _number("SLURM_RESTART_COUNT") or 0)


def current_step() -> Step | None:
    """None in a batch script, and in a shell that salloc or `srun --pty` gave."""
    job, step, nodes = (
        current_job(),
        _number("SLURM_STEP_ID", "SLURM_STEPID"),
        _number("SLURM_STEP_NUM_NODES"),
    )
    if not job or step is None or step >= _FIRST_SPECIAL_STEP or not nodes or "SLURM_PTY_PORT" in os.environ:
        return None
    variable = "SLURM_STEP_NODELIST" if os.environ.get("SLURM_STEP_NODELIST") else "SLURM_JOB_NODELIST"
    try:
        names = list(itertools.islice(node_names(os.environ.get(variable, "")), _MOST_NODES))
    except ValueError as error:
        raise UsageError(f"{variable}: {error}; name the hosts with --nnodes and --master-addr") from None
    node, task = _number("SLURM_NODEID"), _number("SLURM_PROCID")
    tasks = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or nodes
    place = node if tasks == nodes and node is not None else task
    # A batch job that was submitted from a step inherits that step's variables.
    if place is None or (node_name() and node is not None and names[node : node + 1] != [node_name()]):
        return None
    return Step(job, step, names[0], nodes, tasks, place)


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME", "")


def node_names(nodelist: str) -> Iterator[str]:
    """Expands a list such as `a[08-11,15],rack[1-2]n[1-4],b`."""
    ranges = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
    item = rf"(?:[^\[\],\s]|{ranges})+"
    if not re.fullmatch(rf"{item}(?:,{item})*", nodelist):
        raise ValueError(f"{nodelist!r} is not a list of nodes")
    for pattern in re.findall(item, nodelist):
        yield from _expand(pattern)


def _expand(pattern: str) -> Iterator[str]:
    head, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    ranges, _, tail = rest.partition("]")
    for first, _, last in (text.partition("-") for text in ranges.split(",")):
        if int(last or first) < int(first):
            raise ValueError(f"the range {first}-{last} runs backwards")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{head}{number:0{len(first)}}{end}" for end in _expand(tail))


def address_of(node: str) -> str:
    """A node's name need not be known outside Slurm."""
    import subprocess

    from instep.launch._network import resolve

    if resolve(node):
        return node
    try:
        shown = subprocess.run(
            ["scontrol", "show", "node", node], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return node
    found = re.search(rb"\bNodeAddr=(\S+)", shown)
    return os.fsdecode(found[1]) if found else node


def _number(*variables: str) -> int | None:
    values = (os.environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
