"""Runs clang-tidy on the given C++ files, on all cores.

It supplies the flags itself, since CMake builds neither the guard nor the MPI benchmark.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FLAGS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wno-missing-field-initializers",
    "-Isrc",
    "-Itests/cpp",
]
USE_TORCH = ("guard", "nccl_like")


def package_includes(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no {name}. Run this through `make lint`.")
    return Path(spec.origin).parent / "include"


def system_includes(file: Path) -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if file.parent.name in USE_TORCH or "guard" in file.parts:
        torch = package_includes("torch")
        return [torch, torch / "torch/csrc/api/include", python]
    if "bindings" in file.parts:
        return [package_includes("pybind11"), python]
    if "<mpi.h>" in file.read_text():
        command = subprocess.run(["mpicxx.mpich", "-show"], check=True, capture_output=True, text=True).stdout
        return [Path(word[2:]) for word in shlex.split(command) if word.startswith("-I")]
    return []


def is_clean(unit: list[Path]) -> bool:
    """Checks the files as one translation unit."""
    *included, file = unit
    flags = FLAGS + [f"-isystem{folder}" for folder in system_includes(file)]
    flags += [f"--include={other}" for other in included]
    result = subprocess.run(["clang-tidy", "--quiet", file, "--", *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> None:
    files = [Path(name) for name in sys.argv[1:]]
    # torch's headers cost half a minute in each unit, so the guard is one, as in `instep build`.
    guard = [file for file in files if file.parent.name in USE_TORCH]
    units = ([guard] if guard else []) + [[file] for file in files if file not in guard]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, units))
    if not all(clean):
        sys.exit(f"clang-tidy found faults in {clean.count(False)} of {len(units)} translation units")


if __name__ == "__main__":
    main()
