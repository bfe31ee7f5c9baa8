"""Decides where each rank's output goes, in torchrun's layout."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path
from string import Template

from instep.launch._messages import LaunchError
from instep.launch._plan import ATTEMPT, RANK, Output
from instep.launch._runs import Run


class Stream(enum.IntEnum):
    """The values are the bits of --redirects and --tee."""

    stdout = 1
    stderr = 2


@dataclass(frozen=True)
class Selection:
    """Some streams of some ranks."""

    every_rank: int = 0
    by_rank: tuple[tuple[int, int], ...] = ()

    def has(self, rank: int, stream: Stream) -> bool:
        return bool(dict(self.by_rank).get(rank, self.every_rank) & stream)


@dataclass(frozen=True)
class LogRules:
    log_dir: Path | None
    redirects: Selection
    tee: Selection
    shown_ranks: frozenset[int] | None
    prefix_template: str
    role: str
    host_name: str
    has_other_hosts: bool
    filters: dict[Stream, tuple[str, ...]]


class Logs:
    """The log files of one run. They are made here, so that a bad --log-dir fails before the ranks start."""

    def __init__(self, rules: LogRules, run: Run, rendezvous_id: str, size: int) -> None:
        self._rules = rules
        self._size = size
        self._folder: Path | None = None
        root = rules.log_dir or run.directory / "logs"
        if root == Path(os.devnull):
            return
        self._folder = root / f"{rendezvous_id.replace('/', '_')}_{run.id}" / f"attempt_{ATTEMPT}"
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True)
            self.make_folders(0)
        except OSError as error:
            raise LaunchError(
                f"cannot keep logs in {root}: {error.strerror}; choose another place with --log-dir"
            ) from None

    def make_folders(self, attempt: int) -> None:
        def of_attempt(path: Path) -> Path:
            return Path(str(path).replace(ATTEMPT, str(attempt)))

        if self._folder is None:
            return
        for rank in range(self._size):
            of_attempt(self._folder / str(rank)).mkdir(parents=True, exist_ok=True)
            for output in (self.output(rank, stream) for stream in Stream):
                for file in filter(None, (output.log_file, output.filtered_file)):
                    of_attempt(file).touch()

    def error_file(self, rank: int) -> Path | None:
        return self._folder / str(rank) / "error.json" if self._folder else None

    def output(self, rank: int, stream: Stream) -> Output:
        rules = self._rules
        shown = rules.shown_ranks is None or rank in rules.shown_ranks
        teed = rules.tee.has(rank, stream)
        if not self._folder or not (teed or rules.redirects.has(rank, stream)):
            return Output(console=shown)
        log_file = self._folder / str(rank) / f"{stream.name}.log"
        if not (teed and shown):
            return Output(console=False, log_file=log_file)
        prefix = Template(rules.prefix_template).safe_substitute(
            role_name=rules.role,
            rank=RANK if rules.has_other_hosts else rank,
            local_rank=rank,
            hostname=rules.host_name,
        )
        filters = rules.filters[stream]
        filtered_file = self._folder / f"filtered_{stream.name}.log" if filters else None
        return Output(prefix=prefix, log_file=log_file, filtered_file=filtered_file, filters=filters)
