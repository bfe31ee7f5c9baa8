"""Runs clang-tidy on the given C++ files, on all cores.

It supplies the flags itself, since CMake builds neither the guard nor the MPI benchmark.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import units

FLAGS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wno-missing-field-initializers",
    "-Isrc",
    "-Itests/cpp",
]


def package_includes(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no {name}. Run this through `make lint`.")
    return Path(spec.origin).parent / "include"


def uses_torch(file: Path) -> bool:
    return "guard" in file.parts or "nccl_like" in file.parts


def system_includes(file: Path) -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if uses_torch(file):
        torch = package_includes("torch")
        return [torch, torch / "torch/csrc/api/include", python]
    if "bindings" in file.parts:
        return [package_includes("pybind11"), python]
    if "<mpi.h>" in file.read_text():
        command = subprocess.run(["mpicxx.mpich", "-show"], check=True, capture_output=True, text=True).stdout
        return [Path(word[2:]) for word in shlex.split(command) if word.startswith("-I")]
    return []


def faults_in(file: Path, flags: list[str]) -> str:
    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", file, "--", *FLAGS, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode == 0 else f"{result.stdout}{result.stderr}{file} is not clean\n"


def faults_in_joined(unit: list[Path], flags: list[str]) -> str:
    """Joins the texts, since some checks look only at the main file."""
    folders = [f"-iquote{folder}" for folder in {file.parent for file in unit}]
    with tempfile.TemporaryDirectory() as scratch:
        joined = Path(scratch, "joined.cpp")
        joined.write_text("".join(file.read_text() for file in unit))
        return faults_in(joined, flags + folders)


def check(unit: list[Path]) -> bool:
    *others, last = unit
    flags = [f"-isystem{folder}" for folder in system_includes(last)]
    if not others or uses_torch(last):
        faults = faults_in(last, flags + [f"--include={other}" for other in others])
    elif together := faults_in_joined(unit, flags):
        # Only a file's own faults count, and this gives their lines.
        faults = "".join(faults_in(file, flags) for file in unit)
        if not faults:
            print(f"note: files beside {last} clash, which slows this check: {together.splitlines()[0]}")
    else:
        faults = ""
    print(faults, end="", flush=True)
    return not faults


def group(files: list[Path]) -> list[list[Path]]:
    """Headers take most of the time, so a layer is checked as one. The largest units come first."""
    layers = defaultdict(list)
    for file in files:
        layers["torch" if uses_torch(file) else file.parts[:3]].append(file)
    # torch's headers cost half a minute in each unit, so all that use them are one, as in `instep build`.
    guard = layers.pop("torch", [])
    found = [unit for layer in layers.values() for unit in units.group(layer)]
    found.sort(key=lambda unit: sum(file.stat().st_size for file in unit), reverse=True)
    return [guard, *found] if guard else found


def main() -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(check, group([Path(os.path.relpath(name)) for name in sys.argv[1:]])))
    if not all(clean):
        sys.exit(f"clang-tidy found faults in {clean.count(False)} of {len(clean)} translation units")


if __name__ == "__main__":
    main()
