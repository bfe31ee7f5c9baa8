"""What becomes of the Jobs' state when their run ends."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from instep.launch._runs import STATE
from instep.rank._boot import FINISHED
from instep.report._disk import Disk

# Each is a task of its own, so that a slow disk can be told from one that is stuck.
_CHUNK_BYTES = 8 << 20
_MOST_CHUNKS = 1000


def save_copies(copies: list[tuple[int, str]], disk: Disk, on_saved: Callable[[str], None]) -> None:
    """For a run that has failed."""
    for memory, path in copies:
        writer = _Writer(memory, Path(path))
        for offset in range(0, os.fstat(memory).st_size, writer.chunk_bytes):
            disk.submit(functools.partial(writer.copy_chunk, offset))
        disk.submit(functools.partial(writer.finish, on_saved))
        disk.submit(functools.partial(os.close, memory))


def discard_state(copies: list[tuple[int, str]], used: set[Path], run_dir: Path, disk: Disk) -> None:
    """For a run that has finished. Only folders that its Jobs have `used` go, and only in its directory."""
    for memory, _ in copies:
        os.close(memory)
    state = run_dir.absolute() / STATE
    for folder in used:
        if folder.parent.parent == state:
            disk.submit(functools.partial(_remove, folder))


def note_finish(launch: str, run_dir: Path) -> None:
    """By this the next launch knows the save of a host that was cut off, and never heard of the end."""
    (run_dir / FINISHED).mkdir(exist_ok=True)
    (run_dir / FINISHED / launch).touch()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
        folder.parent.parent.rmdir()


class _Writer:
    def __init__(self, memory: int, path: Path) -> None:
        self._memory = memory
        self._path = path
        # Hosts may share the folder, and in containers they have the same pids.
        self._unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}.unfinished")
        self._written = 0
        self.chunk_bytes = max(_CHUNK_BYTES, os.fstat(memory).st_size // _MOST_CHUNKS)

    def copy_chunk(self, offset: int) -> None:
        if offset == self._written:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._unfinished.open("ab" if offset else "wb") as file:
                length = file.write(os.pread(self._memory, self.chunk_bytes, offset))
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
