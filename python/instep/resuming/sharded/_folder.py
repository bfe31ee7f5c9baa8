"""Keeps a folder of torch.distributed.checkpoint beside each checkpoint's file, which vouches for it.

The shards of `X.pt` are in `X.<token>.dcp`. Each save has a new token, so replacing the file is still the one
act that commits.
"""

import contextlib
import os
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instep._core import Refused
from instep.resuming import _folder
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._folder import Damaged, Folder

_SHARDS = re.compile(r"(.+)(\.[0-9a-f]{8}\.dcp)")
_BLOCK_BYTES = 1 << 20
_READERS = 8

# For each file its size and CRC-32.
Checksums = dict[str, tuple[int, int]]


def shards_of(path: Path, checkpoint: Checkpoint) -> Path:
    return path.with_name(path.stem + checkpoint["shards"]["suffix"])


def secure(folder: Path, names: set[str]) -> Checksums:
    for name in names:
        _folder.sync(folder / name)
    return {name: _checksum_of(folder / name) for name in names}


def _checksum_of(path: Path) -> tuple[int, int]:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum


class ShardedFolder(Folder):
    def unfinished(self, suffix: str) -> Path:
        """Where all ranks write."""
        return self.path / f".shards{suffix}{_folder.UNFINISHED}"

    def verify(self, path: Path, checkpoint: Checkpoint) -> None:
        super().verify(path, checkpoint)
        if "shards" not in checkpoint:
            return
        shards, files = shards_of(path, checkpoint), checkpoint["shards"]["files"]
        try:
            with ThreadPoolExecutor(_READERS) as readers:
                found = list(readers.map(_checksum_of, (shards / name for name in files)))
        except PermissionError:
            raise
        except OSError as error:
            raise Damaged(f"cannot read {error.filename or shards}: {error.strerror}") from None
        for name, checksum in zip(files, found, strict=True):
            if checksum != files[name]:
                raise Damaged(f"the checksum of {shards / name} is wrong")

    def write(self, checkpoint: Checkpoint, name: str | None = None) -> Path:
        """Its shards are whole and synced, but still unfinished by name."""
        paths = [self.path / it for it in (_folder.file_for(checkpoint["job"]["step"]), name) if it]
        shards = shards_of(paths[0], checkpoint)
        try:
            self.unfinished(checkpoint["shards"]["suffix"]).rename(shards)
            _folder.sync_folder(shards)
            if name:
                _duplicate(shards, shards_of(paths[1], checkpoint))
            _folder.sync_folder(self.path)
            return super().write(checkpoint, name)
        finally:
            with contextlib.suppress(OSError):
                self._sweep(paths)

    def _sweep(self, written: list[Path]) -> None:
        """Removes the shards of files that were pruned, replaced or never written."""
        for name in os.listdir(self.path):
            if found := _SHARDS.fullmatch(name):
                owner = self.path / f"{found[1]}.pt"
                if owner.exists():
                    unused = owner in written and _names_other_shards(owner, found[2])
                else:
                    unused = owner in written or bool(_folder.STEP_FILE.fullmatch(owner.name))
                if unused:
                    shutil.rmtree(self.path / name, ignore_errors=True)


def _names_other_shards(path: Path, suffix: str) -> bool:
    try:
        return bool(_folder.read(path).get("shards", {}).get("suffix") != suffix)
    except (Damaged, Refused):
        return False


def _duplicate(source: Path, folder: Path) -> None:
    folder.mkdir()
    for name in os.listdir(source):
        _folder.duplicate(source / name, folder / name)
        _folder.sync(folder / name)
    _folder.sync_folder(folder)
