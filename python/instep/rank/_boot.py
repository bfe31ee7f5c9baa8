"""Runs as Python starts, in every process under a supervisor. It must be quick, and import little."""

import os
from types import ModuleType

from instep.rank import _imports
from instep.source import _importer

SUPERVISOR_VARIABLE = "_INSTEP_SUPERVISOR"
GUARD_VARIABLE = "_INSTEP_GUARD"
TORCH_VARIABLE = "_INSTEP_TORCH"  # the folder of the torch that the guard was compiled for
STORE_VARIABLE = "_INSTEP_STORE_PORT"
OBSERVE_VARIABLE = "_INSTEP_OBSERVE"
SCRATCH_VARIABLE = "_INSTEP_SCRATCH"  # a folder that goes when the job does
STATE_VARIABLE = "_INSTEP_STATE"  # where Jobs with no checkpoint_dir are saved
COPIES_VARIABLE = "_INSTEP_COPIES"  # set where the supervisor keeps Jobs' state in memory
GENERATION_VARIABLE = "_INSTEP_GENERATION"  # set only in a job of several hosts
LAUNCH_VARIABLE = "_INSTEP_LAUNCH"  # likewise; unlike the run's id, it is new after a requeue
RUN_VARIABLE = "_INSTEP_RUN"  # the run's id, also under `watch`
BULLETIN_VARIABLE = "_INSTEP_BULLETIN"  # where the supervisor posts its events
# These are for a rank itself, and not for its children.
SEED_VARIABLE = "_INSTEP_SEED"
RECORD_VARIABLE = "_INSTEP_RECORD"  # where it tells the warm parent what it imports

FINISHED = "finished"  # beside the state's folder; it names each launch on several hosts that has finished

_started = False
_hooked = False


def start() -> None:
    global _started
    if _started or SUPERVISOR_VARIABLE not in os.environ:
        return
    _started = True
    _importer.install()
    hook_torch()
    _imports.after_import("multiprocessing.util", _use_scratch_folder)
    seed, record = os.environ.pop(SEED_VARIABLE, ""), os.environ.pop(RECORD_VARIABLE, "")
    # The socket's name holds the supervisor's pid. Its own children are ranks even before they import torch.
    if os.environ[SUPERVISOR_VARIABLE].startswith(f"instep-{os.getppid()}-"):
        from instep.rank import _link, _seeds
        from instep.warm import _record

        _link.connect()
        if seed:
            _seeds.plant(int(seed))
        if record:
            _record.start(record)


def hook_torch() -> None:
    global _hooked
    _imports.install()
    if not _hooked:
        _hooked = True
        _imports.after_import("torch.distributed.distributed_c10d", _install)
        _imports.after_import("torch.utils.data.dataloader", _time_loaders)
        _imports.after_import("torch", _follow_updates)


def _follow_updates(_torch: ModuleType) -> None:
    import contextlib

    # A watched command may have another torch, such as an old one, and its import must not fail for this.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from instep._core import count_update
        from instep.rank import _orders, _replicas, _updates

        _updates.install()
        _updates.add(count_update)
        _replicas.install()
        _orders.install()


def _install(c10d: ModuleType) -> None:
    from instep.rank import _groups

    _groups.install(c10d)


def _time_loaders(loaders: ModuleType) -> None:
    from instep.rank import _activity

    _activity.time_loaders(loaders)


def _use_scratch_folder(util: ModuleType) -> None:
    """A process that is killed would leave the folder that multiprocessing makes for its sockets."""
    stock, scratch = util.get_temp_dir, os.environ.get(SCRATCH_VARIABLE, "")

    def get_temp_dir() -> str:
        try:
            os.makedirs(scratch, 0o700, exist_ok=True)
            is_ours = os.lstat(scratch).st_uid == os.geteuid()
        except OSError:
            is_ours = False
        return scratch if is_ours else str(stock())

    util.get_temp_dir = get_temp_dir  # type: ignore[attr-defined]
