"""Sets up this checkout's .venv: `tools` installs the dependencies, and `instep` the package as well.
`cmake` installs the dependencies only where the system lacks CMake or Ninja. `frameworks` adds the
training frameworks that the slow tests run, and `peers` and `loaders` what the benchmarks measure against.
`oldest` is as `instep`, but in build/oldest-torch and with the oldest torch that instep supports.

torch is about 3 GB, so .venv borrows it: from the Python that runs this script if that has one, and
otherwise from an environment in the user's cache, which all checkouts share.
"""

import compileall
import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Iterator
from pathlib import Path
from py_compile import PycInvalidationMode

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"instep needs Python 3.11 or later, not {platform.python_version()}. Use make PYTHON=...")

import tomllib

ROOT = Path(__file__).resolve().parent.parent
OLDEST = sys.argv[1:] == ["oldest"]
VENV = ROOT / ("build/oldest-torch" if OLDEST else ".venv")
GROUPS = ("frameworks", "fuzz", "peers", "loaders")
# Names the Python that .venv was made from, and marks .venv as ours to replace.
MADE_BY = VENV / "made-by"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PROJECT["project"]["dependencies"]
TORCH = next(name for name in DEPENDENCIES if name.startswith("torch"))
if OLDEST:
    TORCH = TORCH.replace(">=", "==")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def release(text: str) -> tuple[int, ...]:
    """The major and minor number of the first version in `text`."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def pip_install(prefix: Path, *arguments: str) -> None:
    path = os.pathsep.join([str(prefix / "bin"), os.environ.get("PATH", os.defpath)])
    command = [prefix / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *arguments], check=True, env={**os.environ, "PATH": path})


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another set-up, which holds {path}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def unless_done(stamp: Path, inputs: object, work: Callable[[], None]) -> None:
    """The stamp is absent while the work runs, so work that was cut short is done again."""
    if not stamp.exists() or stamp.read_text() != digest(inputs):
        stamp.unlink(missing_ok=True)
        work()
        stamp.write_text(digest(inputs))


def has_torch() -> bool:
    try:
        return release(importlib.metadata.version("torch")) >= release(TORCH)
    except importlib.metadata.PackageNotFoundError:
        return False


def cached_environment() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "instep"
    name = f"{'oldest-torch' if OLDEST else 'torch'}-{sysconfig.get_config_var('SOABI')}"
    prefix = cache / name

    def create() -> None:
        say(f"Installing {TORCH} (3 GB to fetch, 6 on disk) in {prefix}, for all checkouts.")
        if not OLDEST:
            say("To use a torch that you already have: make PYTHON=/path/to/its/python")
        venv.create(prefix, clear=True, symlinks=True, with_pip=True)
        pip_install(prefix, TORCH, *DEPENDENCIES)

    with locked(cache / f"{name}.lock"):
        unless_done(prefix / "done", TORCH, create)
    return prefix


def folders_to_borrow() -> list[str]:
    if OLDEST or not has_torch():
        return [str(site_packages(cached_environment()))]
    listing = "import json, sys; print(json.dumps(sys.path))"
    everything = json.loads(output_of(sys.executable, "-P", "-c", listing))
    standard = json.loads(output_of(sys.executable, "-I", "-S", "-c", listing))
    return [folder for folder in everything if folder not in standard]


def site_packages(prefix: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))


def missing_build_tools() -> list[str]:
    cmake_works = shutil.which("cmake") and release(output_of("cmake", "--version")) >= (3, 22)
    return ([] if cmake_works else ["cmake"]) + ([] if shutil.which("ninja") else ["ninja"])


def empty_venv() -> None:
    if not MADE_BY.exists() and any(VENV.glob("*")):
        sys.exit(f"{VENV} was not made by make. Move it elsewhere; make PYTHON=... can borrow its torch.")
    VENV.mkdir(exist_ok=True)
    MADE_BY.write_text(sys.executable)
    for entry in set(VENV.iterdir()) - {MADE_BY}:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def add_torchrun() -> None:
    program = VENV / "bin/torchrun"
    program.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n')
    program.chmod(0o755)


def install_tools() -> None:
    borrowed = folders_to_borrow()
    requirements = DEPENDENCIES + PROJECT["build-system"]["requires"] + PROJECT["dependency-groups"]["dev"]

    def create() -> None:
        say(f"Setting up {VENV}")
        empty_venv()
        venv.create(VENV, symlinks=True, with_pip=True)
        # Python does not read the .pth files of folders added like this, so an instep installed there
        # stays out of the way. They are added in order of name, and these must come last.
        (site_packages(VENV) / "zz-borrowed.pth").write_text("".join(f"{folder}\n" for folder in borrowed))
        pip_install(VENV, *requirements)
        if tools := missing_build_tools():
            pip_install(VENV, "--ignore-installed", *tools)  # a borrowed package puts no program in .venv/bin

    inputs = (ROOT, os.path.realpath(sys.executable), sys.version, borrowed, requirements)
    unless_done(VENV / "tools-done", inputs, create)
    add_torchrun()


def install_group(name: str) -> None:
    requirements = PROJECT["dependency-groups"][name]

    def install() -> None:
        # With torch pinned, pip fails where it would otherwise put another in front of the borrowed one.
        asking = "import importlib.metadata as m; print(m.version('torch'))"
        version = output_of(VENV / "bin/python", "-c", asking).strip()
        pip_install(VENV, f"torch=={version}", *requirements)

    unless_done(VENV / f"{name}-done", requirements, install)


def install_instep() -> None:
    built = [
        ROOT / "CMakeLists.txt",
        ROOT / "pyproject.toml",
        *ROOT.glob("python/*.pth"),
        *ROOT.glob("src/**/*"),
    ]
    contents = [(path, path.read_bytes()) for path in sorted(built) if path.is_file()]
    # An editable install reads Python files in place, but lists them when it is made.
    modules = sorted(ROOT.glob("python/**/*.py"))

    def build() -> None:
        say("Building instep, which takes a few minutes the first time")
        folder = "editable-oldest" if OLDEST else "editable"
        build_dir = f"--config-settings=build-dir=build/{folder}/{{wheel_tag}}"
        pip_install(VENV, "--no-build-isolation", "--no-deps", build_dir, "--editable", str(ROOT))

    unless_done(VENV / "instep-done", (contents, modules), build)
    # Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile these anew.
    compileall.compile_dir(ROOT / "python", quiet=2, invalidation_mode=PycInvalidationMode.CHECKED_HASH)


def main() -> None:
    commands = ("cmake", "tools", "instep", "oldest", *GROUPS)
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(f"usage: environment.py {'|'.join(commands)}")
    if sys.argv[1] == "cmake" and not missing_build_tools():
        return
    if Path(sys.prefix).resolve() == VENV.resolve() and MADE_BY.exists():
        # .venv is activated, and cannot borrow from itself or be made again by itself.
        path = os.environ.get("PATH", os.defpath).split(os.pathsep)
        os.environ["PATH"] = os.pathsep.join(folder for folder in path if Path(folder) != VENV / "bin")
        os.execv(MADE_BY.read_text(), [MADE_BY.read_text(), *sys.argv])
    try:
        with locked(ROOT / f"build/{'oldest' if OLDEST else 'environment'}.lock"):
            install_tools()
            if sys.argv[1] in ("instep", "oldest"):
                install_instep()
            elif sys.argv[1] in GROUPS:
                install_group(sys.argv[1])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Set-up failed, and the next run will try again. It ran: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
