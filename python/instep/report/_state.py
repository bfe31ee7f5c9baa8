"""What becomes of the Jobs' state when their run ends."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from instep.launch._runs import STATE
from instep.report._disk import Disk

# Each is a task of its own, so that a slow disk can be told from one that is stuck.
_CHUNK_BYTES = 128 << 20


def settle_state(
    copies: list[tuple[int, str]], failed: bool, run_dir: Path, disk: Disk, on_saved: Callable[[str], None]
) -> None:
    """Writes the donors' copies of a run that has failed. One that has finished needs no state."""
    for memory, path in copies:
        if failed:
            writer = _Writer(memory, Path(path))
            for offset in range(0, os.fstat(memory).st_size, _CHUNK_BYTES):
                disk.submit(functools.partial(writer.copy_chunk, offset))
            disk.submit(functools.partial(writer.finish, on_saved))
        disk.submit(functools.partial(os.close, memory))
    if not failed:
        disk.submit(lambda: _remove_own_folders(run_dir / STATE))


def _remove_own_folders(state: Path) -> None:
    """A run directory that the user chose may hold their files too."""
    for pattern in ("world-[0-9]*", "rank-[0-9]*"):
        for folder in state.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        state.rmdir()


class _Writer:
    def __init__(self, memory: int, path: Path) -> None:
        self._memory = memory
        self._path = path
        self._unfinished = path.with_name(f".{path.name}.{os.getpid()}.unfinished")
        self._written = 0

    def copy_chunk(self, offset: int) -> None:
        if offset == self._written:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._unfinished.open("ab" if offset else "wb") as file:
                length = file.write(os.pread(self._memory, _CHUNK_BYTES, offset))
                file.flush()
                os.fsync(file.fileno())
            self._written += length

    def finish(self, on_saved: Callable[[str], None]) -> None:
        if self._written != os.fstat(self._memory).st_size:
            self._unfinished.unlink(missing_ok=True)
            return
        self._unfinished.replace(self._path)
        with contextlib.suppress(OSError):
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        on_saved(str(self._path))
