"""Runs as Python starts, in every process under a supervisor. It must be quick, and import little."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from instep.source import _importer

SUPERVISOR_VARIABLE = "_INSTEP_SUPERVISOR"
GUARD_VARIABLE = "_INSTEP_GUARD"
TORCH_VARIABLE = "_INSTEP_TORCH"  # the folder of the torch that the guard was compiled for
STORE_VARIABLE = "_INSTEP_STORE_PORT"

_C10D = "torch.distributed.distributed_c10d"
_started = False


def start() -> None:
    global _started
    if _started or SUPERVISOR_VARIABLE not in os.environ:
        return
    _started = True
    _importer.install()
    # The socket's name holds the supervisor's pid. Its own children are ranks even before they import torch.
    if os.environ[SUPERVISOR_VARIABLE].startswith(f"instep-{os.getppid()}-"):
        from instep.rank import _link

        _link.connect()
    if _C10D in sys.modules:
        _install(sys.modules[_C10D])
    else:
        sys.meta_path.insert(0, _Finder())


def _install(c10d: ModuleType) -> None:
    from instep.rank import _groups

    _groups.install(c10d)


class _Finder:
    """Hooks c10d as soon as it has run, before any other module can copy its functions."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _C10D else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                _install(module)

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec
