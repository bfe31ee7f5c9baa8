"""A Job's checkpoints on disk."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch

from instep._core import Refused
from instep.job._team import tell
from instep.rank._boot import GENERATION_VARIABLE, LAUNCH_VARIABLE
from instep.resuming._checkpoint import FORMAT, RESIZED_FORMAT, SHARDED_FORMAT, Checkpoint, is_of_this_launch
from instep.resuming._manifest import require_form

STEP_FILE = re.compile(r"step-(\d+)(?:\.g\d+\.p\d+)?\.pt")
UNFINISHED = ".unfinished"
# Another host may still be writing a file that has changed since.
_SECONDS_UNTIL_LEFT_OVER = 600
_HOLDER_BYTES = 64

# A process that closed any descriptor of a lock's file would lose the lock.
_locks: dict[Path, int] = {}


class Damaged(Exception):
    """The message says how."""


class Unusable(Refused):
    """A folder has checkpoints, but none to go on from."""


def file_for(step: int) -> str:
    return f"step-{step:08d}.pt"


def file_for_copy(checkpoint: Checkpoint) -> str:
    """A host that is cut off may write its copy late, and must not replace a later generation's file."""
    facts = checkpoint["job"]
    plain = file_for(facts["step"])
    return f"{plain[:-3]}.g{facts['generation']}.p{facts['point']}.pt" if _has_other_hosts() else plain


def _has_other_hosts() -> bool:
    """Now, or in an earlier generation."""
    return GENERATION_VARIABLE in os.environ


def require_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {name!r}")
    if not re.fullmatch(r"[^./\0\n][^/\0\n]*", name) or len(os.fsencode(name)) > 200:
        raise ValueError(
            f"{what} must be a file name of 1 to 200 bytes, with no / and no . first, not {name!r}"
        )
    if STEP_FILE.fullmatch(f"{name.removesuffix('.pt')}.pt"):
        raise ValueError(f"{what} cannot be {name!r}, which is how checkpoints without a name are called")
    return name


def dump(checkpoint: Checkpoint, file: IO[bytes]) -> None:
    wanted = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, file)
    finally:
        torch.serialization.set_crc32_options(wanted)
    file.flush()


def read(path: Path) -> Checkpoint:
    """Its tensors stay in the file until they are used."""
    try:
        checkpoint: Checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        version = checkpoint["format"]
        if version in (FORMAT, SHARDED_FORMAT, RESIZED_FORMAT):
            require_form(checkpoint)
            return checkpoint
    except PermissionError:
        raise
    except Exception as error:
        raise Damaged(str(error).partition("\n")[0][:200]) from None
    raise Refused(
        f"{path} has format {version!r}, and this instep reads up to {RESIZED_FORMAT}; use a newer instep"
    )


def order_of(checkpoint: Checkpoint) -> tuple[int, int, bool]:
    return checkpoint["job"]["generation"], checkpoint["job"]["point"], checkpoint["job"]["finished"]


def verify(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except Exception as error:
        raise Damaged(str(error)) from None
    if damaged:
        raise Damaged(f"the checksum of {damaged} is wrong")


def digest_of(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        return hashlib.sha256(
            repr([(it.file_size, it.CRC) for it in archive.infolist()]).encode()
        ).hexdigest()


class Folder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep
        self._sound: list[Path] = []  # the oldest first
        self._ids: dict[Path, str] = {}  # of the jobs of those that were read

    def lock(self) -> None:
        """The lock goes with its process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        real = self.path.resolve()
        if real in _locks:
            os.close(_locks.pop(real))
        lock = os.open(real / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(lock, _holder().ljust(_HOLDER_BYTES), 0)
        except (BlockingIOError, PermissionError):
            holder = os.pread(lock, _HOLDER_BYTES, 0)
            os.close(lock)
            if _is_left_behind(holder):
                return
            raise Refused(
                f"another live job is using {self.path}; give this one another checkpoint_dir"
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        _locks[real] = lock
        for leftover in self.path.glob(f".*{UNFINISHED}"):
            if _has_other_hosts() and _may_be_in_flight(leftover):
                continue
            if leftover.is_dir():
                shutil.rmtree(leftover, ignore_errors=True)
            else:
                leftover.unlink(missing_ok=True)

    def newest(self, other: Checkpoint | None) -> tuple[Path, Checkpoint] | None:
        """The newest that is whole, unless `other` is as new. Each that is damaged is named."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        steps = sorted((int(found[1]), name) for name in names if (found := STEP_FILE.fullmatch(name)))
        self._sound = [self.path / name for _, name in steps]
        readable = []
        for step, name in steps:
            if other is None or _has_other_hosts() or step >= other["job"]["step"]:
                with self._unless_damaged(self.path / name):
                    readable.append((self.path / name, read(self.path / name)))
        self._ids = {path: it["job"]["id"] for path, it in readable}
        current = [(path, it) for path, it in readable if is_of_this_launch(it)]
        if current or (other is not None and is_of_this_launch(other)):
            readable = current
        if len({it["job"]["id"] for _, it in readable}) > 1:
            raise Unusable(f"{self.path} holds checkpoints of different jobs; move those of one elsewhere")
        for path, checkpoint in sorted(readable, key=lambda pair: order_of(pair[1]), reverse=True):
            if other is not None and order_of(other) >= order_of(checkpoint):
                return None
            with self._unless_damaged(path):
                self.verify(path, checkpoint)
                return path, checkpoint
        if steps and other is None:
            raise Unusable(
                f"every checkpoint in {self.path} is damaged; to start afresh, move them elsewhere"
            )
        return None

    def drop_late_saves(self, finished: set[str]) -> None:
        """A host that was cut off may save after its launch has `finished`."""
        for path in self.path.glob("step-*.pt") if finished else ():
            with contextlib.suppress(Damaged, Refused, OSError):
                if read(path)["job"].get("launch", ("",))[0] in finished:
                    path.unlink()

    def spare_other_jobs(self, job_id: str) -> None:
        """A host may join with their checkpoints in its folder. Those are never pruned."""
        self._sound = [it for it in self._sound if self._ids.get(it, job_id) == job_id]

    def verify(self, path: Path, checkpoint: Checkpoint) -> None:
        verify(path)

    @contextlib.contextmanager
    def _unless_damaged(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            self._sound.remove(path)
            tell(
                "warning",
                f"warning: checkpoint {path} is damaged, and is passed over: {error}",
                path=str(path),
            )

    def write(self, checkpoint: Checkpoint, name: str | None = None) -> Path:
        """Older ones go only when this one is safe."""
        path = self.path / file_for(checkpoint["job"]["step"])
        self.path.mkdir(parents=True, exist_ok=True)
        path = _replace(
            path, lambda unfinished: _write_new(checkpoint, unfinished), lambda: _free_path(path, checkpoint)
        )
        if name is not None:
            _replace(self.path / name, lambda unfinished: duplicate(path, unfinished))
        self._sound = [*(it for it in self._sound if it != path), path]
        while len(self._sound) > self._keep:
            self._sound.pop(0).unlink(missing_ok=True)
        return path


def _holder() -> bytes:
    return os.fsencode(f"{os.environ.get(LAUNCH_VARIABLE, '')} {os.environ.get(GENERATION_VARIABLE, '')}")


def _is_left_behind(holder: bytes) -> bool:
    """A host that is frozen or cut off keeps its lock, though this launch has gone on without it."""
    its, own = holder.split(), _holder().split()
    return len(its) == len(own) == 2 and its[0] == own[0] and its[1].isdigit() and int(its[1]) < int(own[1])


def _may_be_in_flight(unfinished: Path) -> bool:
    try:
        return time.time() - unfinished.stat().st_mtime < _SECONDS_UNTIL_LEFT_OVER
    except OSError:
        return True


def _free_path(path: Path, checkpoint: Checkpoint) -> Path:
    """Across hosts, a later generation or another job may have a file of that step."""
    own = checkpoint["job"]
    with contextlib.suppress(Damaged, Refused, OSError):
        its = read(path)["job"] if _has_other_hosts() else own
        if its["generation"] > own["generation"] or its["id"] != own["id"]:
            return path.with_name(file_for_copy(checkpoint))
    return path


def _write_new(checkpoint: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:
        dump(checkpoint, file)


def duplicate(source: Path, path: Path) -> None:
    try:
        os.link(source, path)
    except OSError:
        shutil.copyfile(source, path)


def _replace(path: Path, make: Callable[[Path], None], last_look: Callable[[], Path] | None = None) -> Path:
    """`last_look` may give another path, once the file is written."""
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}{UNFINISHED}")
    try:
        make(unfinished)
        sync(unfinished)
        path = unfinished.replace(last_look() if last_look else path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)
    return path


def sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
