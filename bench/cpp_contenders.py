"""Builds and starts the C++ programs: instep's, and one for each MPI."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from commands import BenchError, output_of
from machine import two_cores

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "bench"

_OPEN_MPI = ["mpirun.openmpi", "-n", "2", "--bind-to", "core", "--mca", "oob_tcp_if_include", "lo"]
_OPEN_MPI += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
# The setting's names in Open MPI 4 and 5.
_NO_SINGLE_COPY = ["--mca", "btl_vader_single_copy_mechanism", "none", "--mca", "smsc", "^cma,knem,xpmem"]
_MPICH = ["mpirun.mpich", "-n", "2", "-bind-to", "core", "-launcher", "fork", "-iface", "lo"]
_MPICH += ["-hosts", "127.0.0.1", "-genv", "UCX_TLS", "self,sm", "-genv", "FI_TCP_IFACE", "lo"]

# Each contender's launcher and program.
CONTENDERS = {
    "Open MPI": (_OPEN_MPI, "all_reduce_openmpi"),
    "Open MPI without single-copy": (_OPEN_MPI + _NO_SINGLE_COPY, "all_reduce_openmpi"),
    "MPICH": (_MPICH, "all_reduce_mpich"),
    "instep": ([], "all_reduce_instep"),
}


def build() -> None:
    tools = [f"{tool}.{mpi}" for mpi in ("openmpi", "mpich") for tool in ("mpicxx", "mpirun")]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise BenchError(
            f"the section cpp needs {', '.join(missing)}. "
            "On Debian: apt-get install libopenmpi-dev openmpi-bin libmpich-dev mpich"
        )
    output_of(["cmake", "-S", ROOT, "-B", BUILD, "-DCMAKE_BUILD_TYPE=Release", "-DINSTEP_BENCH=ON"])
    targets = ["all_reduce_instep", "bench_openmpi", "bench_mpich"]
    output_of(["cmake", "--build", BUILD, "--parallel", len(os.sched_getaffinity(0)), "--target", *targets])


def versions() -> dict[str, str]:
    compiler = re.findall(
        r"^CMAKE_CXX_COMPILER:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE
    )
    programs = {"compiler": compiler[0], "Open MPI": "mpirun.openmpi", "MPICH": "mpirun.mpich"}
    texts = {name: output_of([program, "--version"]) for name, program in programs.items()}
    return {
        name: text.splitlines()[0] if name == "compiler" else re.findall(r"\d+(?:\.\d+)+", text)[0]
        for name, text in texts.items()
    }


def launch(contender: str, sizes: list[int], seconds: float) -> dict[tuple[str, int], float]:
    """Seconds for one call, by variant and size."""
    launcher, program = CONTENDERS[contender]
    with tempfile.TemporaryDirectory() as folder:
        # Open MPI does not run as root, so under root all contenders run as nobody, from a copy.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)
        command = [*launcher, shutil.copy(BUILD / "bench" / program, folder), *two_cores(), seconds, *sizes]
        output = output_of(command, {"HOME": folder, "TMPDIR": folder}, cwd=folder, user=user)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {
        (contender if line["in_place"] else f"{contender}, out of place", line["bytes"]): line["seconds"]
        for line in lines
    }
