"""Measures instep beside Gloo, MPI, torchrun, torchft and other loaders, and checks each figure's target.

Exit status: 0 if all targets hold, 1 if one is missed, 2 if a figure could not be measured.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cpp_contenders
import drift
import frozen_source
import hosts
import hosts_job
import job_cost
import kills
import loaders
import machine
import many_hosts
import python_contenders
import recovery
import starting
import supervision
from commands import BenchError
from report import CpuShare, Speedup, Table, markdown, size_name

SIZES = [4, 64 * 2**10, 2**20, 25 * 2**20]
CPP_TITLE = "float32 all_reduce from C++, two pinned ranks, against the fastest MPI variant"
CPP_TARGET = 1.25
# A virtual machine's two cores may share a die in one launch and not in the next, which changes these times
# severalfold. So each launch that is asked for becomes this many short ones.
CPP_LAUNCHES = 5


@dataclass(frozen=True)
class Figure:
    name: str  # as ranks.py knows it
    what: str
    target: float


@dataclass(frozen=True)
class Section:
    title: str
    figures: list[Figure]
    ranks: int = 2
    kind: type[Speedup] | type[CpuShare] = Speedup


def at_each_size(operation: str, targets: list[float]) -> list[Figure]:
    return [
        Figure(f"{operation}:{size}", f"{operation}, {size_name(size)}", target)
        for size, target in zip(SIZES, targets, strict=True)
    ]


PYTHON_SECTIONS = {
    "all_reduce": Section(
        "float32 all_reduce from Python, two ranks", at_each_size("all_reduce", [25, 25, 15, 3])
    ),
    "crowded": Section(
        "float32 all_reduce from Python, four ranks on two cores",
        at_each_size("all_reduce", [3] * 4),
        ranks=4,
    ),
    "others": Section(
        "Other float32 collectives from Python, two ranks; the size is one rank's part",
        [
            figure
            for operation in ("broadcast", "all_gather", "reduce_scatter")
            for figure in at_each_size(operation, [2] * 4)
        ],
    ),
    "ddp": Section("A DDP step, two ranks", [Figure("ddp", "three layers of width 256, batch 32, SGD", 2.5)]),
    "waiting": Section(
        "CPU use of a waiting rank, all threads",
        [Figure("waiting", "all_reduce, the peer one second late", 0.02)],
        kind=CpuShare,
    ),
}
SECTIONS = [
    *PYTHON_SECTIONS,
    "cpp",
    "supervision",
    "drift",
    "starting",
    "source",
    "job",
    "recovery",
    "kills",
    "loader",
    "simulated",
    "hosts",
    "hosts-job",
]


def in_turns(contenders: Iterable[str], launches: int, what: str) -> Iterator[str]:
    """The machine's speed drifts, so the contenders alternate, and take turns at going first."""
    order = list(contenders)
    for launch in range(launches):
        print(f"{what}: launch {launch + 1} of {launches}", file=sys.stderr, flush=True)
        yield from order[:: -1 if launch % 2 else 1]


def measure_python(sections: list[Section], launches: int, seconds: float) -> dict[str, Table]:
    samples = defaultdict(list)
    for ranks in sorted({section.ranks for section in sections}):
        names = [figure.name for section in sections if section.ranks == ranks for figure in section.figures]
        for contender in in_turns(python_contenders.LAUNCHERS, launches, f"Python, {ranks} ranks"):
            for name, value in python_contenders.launch(contender, ranks, names, seconds).items():
                samples[contender, ranks, name].append(value)

    def row(section: Section, figure: Figure):
        theirs, ours = (samples[contender, section.ranks, figure.name] for contender in ("Gloo", "instep"))
        return section.kind(figure.what, "Gloo", theirs, ours, figure.target)

    return {section.title: [row(section, figure) for figure in section.figures] for section in sections}


def measure_cpp(launches: int, seconds: float) -> Table:
    samples: dict[int, dict[str, list[float]]] = {size: defaultdict(list) for size in SIZES}
    for contender in in_turns(cpp_contenders.CONTENDERS, launches, "C++"):
        for (variant, size), value in cpp_contenders.launch(contender, SIZES, seconds).items():
            samples[size][variant].append(value)
    rows = []
    for size, variants in samples.items():
        ours = variants.pop("instep")
        peer, theirs = min(variants.items(), key=lambda variant: statistics.median(variant[1]))
        rows.append(Speedup(f"all_reduce, {size_name(size)}", peer, theirs, ours, CPP_TARGET))
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--launches", type=int, default=5, help="launches of each contender (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.3, help="for a figure in a launch (default: 0.3)")
    parser.add_argument("--json", action="store_true", help="print JSON, with each launch's figures")
    parser.add_argument("--smoke", action="store_true", help="only check that it runs; no target is enforced")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    if arguments.smoke:
        arguments.launches, arguments.seconds = 1, 0.0
    arguments.sections = arguments.sections or SECTIONS
    return arguments


def main() -> int:
    arguments = parse_arguments()
    effort = arguments.launches, arguments.seconds
    facts = machine.describe()
    facts["method"] = "medians over {} launches of the median batch, {:g} s for a figure".format(*effort)
    if "cpp" in arguments.sections:
        cpp_contenders.build()
        facts |= cpp_contenders.versions()
    chosen = [section for name, section in PYTHON_SECTIONS.items() if name in arguments.sections]
    tables = measure_python(chosen, *effort)
    if "cpp" in arguments.sections:
        tables[CPP_TITLE] = measure_cpp(arguments.launches * CPP_LAUNCHES, arguments.seconds / CPP_LAUNCHES)
    if "supervision" in arguments.sections:
        tables[supervision.TITLE] = supervision.measure(*effort)
    if "drift" in arguments.sections:
        tables[drift.TITLE] = drift.measure(*effort)
    if "starting" in arguments.sections:
        tables[starting.TITLE] = starting.measure(arguments.launches)
    if "source" in arguments.sections:
        tables[frozen_source.TITLE] = frozen_source.measure(arguments.launches)
    if "job" in arguments.sections:
        tables[job_cost.TITLE] = job_cost.measure(*effort)
    if "recovery" in arguments.sections:
        tables[recovery.TITLE] = recovery.measure(arguments.launches)
    if "kills" in arguments.sections:
        tables[kills.TITLE] = kills.measure(arguments.launches, smoke=arguments.smoke)
    if "simulated" in arguments.sections:
        tables[many_hosts.TITLE] = many_hosts.measure(arguments.launches)
    if "loader" in arguments.sections:
        tables |= loaders.measure(
            in_turns(loaders.CONTENDERS, arguments.launches, "loader"), arguments.seconds
        )
    if "hosts" in arguments.sections:
        tables |= hosts.measure(in_turns(hosts.CONTENDERS, arguments.launches, "hosts"), arguments.seconds)
    if "hosts-job" in arguments.sections:
        tables |= hosts_job.measure(*effort)

    if arguments.json:
        sections = {title: [row.as_json() for row in rows] for title, rows in tables.items()}
        print(json.dumps({"sections": sections, "machine": facts}, indent=2))
    else:
        print(markdown(tables, facts))
    missed = any(row.holds() is False for rows in tables.values() for row in rows)
    return 1 if missed and not arguments.smoke else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
