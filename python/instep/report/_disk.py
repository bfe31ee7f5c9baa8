"""Does the reporter's file I/O on other threads, so that a stuck disk holds back neither verdict nor exit."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from instep.source._reader import source_line

Place = tuple[str, int]

_MOST_TASKS = 4096
_PATIENCE = 5  # seconds for one task, once the job has ended
_TIME_TO_READ = 1
_ROTATE_AT = 256 * 2**20


class Disk:
    """Runs tasks in order. A full disk is no reason to stop training, so the first failure is only told."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._say = say
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._done = 0
        self._complained = False
        self._thread = threading.Thread(target=self._work, name="disk", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> bool:
        """False if the task is dropped, since too many wait."""
        if has_room := self._tasks.qsize() < _MOST_TASKS:
            self._tasks.put(task)
        else:
            self._complain_of_standstill()
        return has_room

    def append(self, name: str, text: str) -> None:
        self.submit(lambda: self._append(self._folder / name, text))

    def replace(self, name: str, make_text: Callable[[], str]) -> None:
        """The file is never seen in part."""
        self.submit(lambda: self._replace(self._folder / name, make_text()))

    def close(self) -> None:
        """Waits for the tasks for as long as they make progress."""
        self._tasks.put(None)
        seen = -1
        while self._thread.is_alive() and seen != self._done:
            seen = self._done
            self._thread.join(_PATIENCE)
        if self._thread.is_alive():
            self._complain_of_standstill()

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                place = getattr(error, "filename", None) or self._folder
                self._complain(f"cannot write {place}: {getattr(error, 'strerror', None) or repr(error)}")
            self._done += 1

    def _complain_of_standstill(self) -> None:
        self._complain(
            f"the disk under {self._folder} does not answer, so some of this run's files are missing"
        )

    def _complain(self, text: str) -> None:
        if not self._complained:
            self._complained = True
            self._say(text)

    @staticmethod
    def _append(path: Path, text: str) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        if path.stat().st_size >= _ROTATE_AT:
            path.replace(f"{path}.1")

    @staticmethod
    def _replace(path: Path, text: str) -> None:
        part = Path(f"{path}.part")
        part.write_text(text, encoding="utf-8", errors="surrogateescape")
        part.replace(path)


class SourceLines:
    def __init__(self, source: Mapping[str, str]) -> None:
        self._source = source
        self._reader: threading.Thread | None = None

    def read(self, places: Iterable[Place]) -> dict[Place, str]:
        """As many as can be read in a moment."""
        lines: dict[Place, str] = {}

        def read_all() -> None:
            for file, line in places:
                lines[file, line] = source_line(self._source, file, line)

        if self._reader is None or not self._reader.is_alive():
            self._reader = threading.Thread(target=read_all, name="source", daemon=True)
            self._reader.start()
            self._reader.join(_TIME_TO_READ)
        return lines.copy()


def shorten(file: str) -> str:
    """Relative, if it is below the working directory."""
    try:
        return file.removeprefix(os.path.join(os.getcwd(), "")) if os.getcwd() != "/" else file
    except OSError:
        return file
