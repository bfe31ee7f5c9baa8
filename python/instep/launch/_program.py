"""The command line of a rank, checked before anything starts."""

import os
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from string import Template
from typing import Literal

from instep.launch._messages import UsageError

_RUN_PATH = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "executable", "run-path"]
    words: list[str]  # its name, then its arguments

    def argv(self, rank: int) -> list[str]:
        words = [Template(word).safe_substitute(local_rank=rank) for word in self.words]
        match self.kind:
            case "executable":
                require_executable(self.words[0])
                return [self.words[0], *words[1:]]
            case "run-path":
                _require_script(words[0])
                return [sys.executable, "-u", "-c", _RUN_PATH, *words]
            case "module":
                _require_module(words[0])
                return [_python(), "-u", "-m", *words]
            case "script":
                _require_script(words[0])
                return [_python(), "-u", *words]

    def may_fork(self) -> bool:
        """PYTHON_EXEC may be a wrapper, such as a profiler, that each rank must pass through."""
        return self.kind != "executable" and not os.environ.get("PYTHON_EXEC")


def require_executable(name: str) -> None:
    if shutil.which(name):
        return
    if not os.path.isfile(name):
        raise UsageError(f"cannot find the program {name!r}; check its name and PATH")
    if not os.access(name, os.X_OK):
        raise UsageError(f"{name} is not executable; put its interpreter before it, or use chmod +x")
    raise UsageError(f"{name} is not on PATH; write ./{name}")


def _python() -> str:
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if not shutil.which(python):
        raise UsageError(f"PYTHON_EXEC: cannot find the program {python!r}; correct it or unset it")
    return python


def _require_script(name: str) -> None:
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise UsageError(f"{name} is a directory with no __main__.py; name the script in it")
    if not os.path.exists(name):
        advice = "check its path, or use -m for a module"
        if shutil.which(name):
            advice = f"leave out {name!r}" if name.startswith("python") else "use --no-python for a program"
        raise UsageError(f"cannot find the script {name!r}; {advice}")


def _require_module(name: str) -> None:
    if os.environ.get("PYTHON_EXEC"):
        return  # another interpreter has other modules
    # Finding a submodule would run its package's code, which may import torch.
    package = name.partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or _is_installed(package)):
        raise UsageError(f"cannot find the module {name!r}; install it, or start from its parent directory")


def _is_installed(package: str) -> bool:
    return package in sys.modules or find_spec(package) is not None
