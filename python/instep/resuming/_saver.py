"""Writes checkpoints, one at a time, while training goes on."""

import threading
import time
from collections.abc import Callable

from instep.job._team import tell
from instep.resuming import _plain
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._folder import Folder


class Saver:
    needs_all_ranks = False  # to finish a checkpoint that it has begun

    def __init__(self, folder: Folder, every: float) -> None:
        self.folder = folder
        self._every = every
        self._due_at = time.monotonic() + every
        self._thread: threading.Thread | None = None
        # The step of the newest checkpoint that is safe, and whether that says the Job has finished.
        self.saved: tuple[int, bool] = (0, False)

    def count_from_newest(self) -> None:
        """For a restart, or else a job that fails often would never save."""
        times = [path.stat().st_mtime for path in self.folder.path.glob("step-*.pt")]
        self._due_at -= time.time() - max(times, default=0)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at and not self.is_busy()

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, checkpoint: Checkpoint, name: str | None = None) -> None:
        """Returns once it has a copy. With no memory for one, it returns once the checkpoint is written."""
        self.wait()
        self._due_at = time.monotonic() + self._every
        try:
            copy = _plain.copied_to_cpu(checkpoint)
        except (MemoryError, RuntimeError):
            self.write(checkpoint, name)
            return
        self._in_background(self.write, copy, name)

    def _in_background(self, write: Callable[..., bool], *args: object) -> None:
        # The process waits for it as it ends, but only after a hand-over, which is more urgent.
        self._thread = threading.Thread(target=write, args=args, name="instep checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def write(self, checkpoint: Checkpoint, name: str | None = None) -> bool:
        """A full disk is no reason to stop training, so a failure is only told."""
        step = checkpoint["job"]["step"]
        try:
            path = self.folder.write(checkpoint, name)
        except Exception as error:
            self.tell_failure(step, error)
            return False
        self.saved = step, checkpoint["job"]["finished"]
        tell("checkpoint", "", step=step, path=str(path))
        return True

    def tell_failure(self, step: int, error: Exception) -> None:
        text = f"warning: cannot save step {step} in {self.folder.path}: {reason_for(error)}"
        tell("warning", text, step=step)


def reason_for(error: Exception) -> str:
    # torch's writer fails again as it closes, and hides the first error.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return str(getattr(cause, "strerror", None) or cause) or type(cause).__name__
