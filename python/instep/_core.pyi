from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import Enum, IntEnum
from typing import Any

ECHO_PREFIX: str

def printable(text: bytes) -> str: ...

class GroupId(IntEnum):
    NONE = 0

class Cause(Enum):
    OWN = 0
    OWN_BEFORE_ECHO = 1
    ECHO = 2

class Reuse(Enum):
    FIRST_USE = 0
    REUSED = 1
    RANK_0_IS_LATE = 2

class Member:
    @staticmethod
    def connect(socket_name: str, library_folders: Sequence[bytes], /) -> Member: ...
    @staticmethod
    def current() -> Member | None: ...
    def begin_world(
        self, place: bytes, rank: int, size: int, timeout: timedelta, chosen: bool, /
    ) -> GroupId: ...
    def ask_reuse(self) -> Reuse: ...
    def begin_group(
        self, name: str, members: Sequence[int], timeout: timedelta, chosen: bool, /
    ) -> GroupId: ...
    def attach(self, group: GroupId, handle: int, on_gloo: bool, lifted: timedelta, /) -> bool: ...
    def abandon(self, group: GroupId, timed_out: bool, /) -> None: ...
    def close(self, group: GroupId, drain: bool, unwinding: bool, /) -> None: ...
    def report(
        self,
        cause: Cause,
        kind: bytes,
        message: bytes,
        traceback: bytes,
        hint: bytes,
        stack: Sequence[tuple[bytes, int]],
        /,
    ) -> bool: ...
    def note_exit_call(self) -> None: ...
    def exit(self, failed: bool, /) -> None: ...

class OutputRoute:
    def __init__(
        self,
        console: bool,
        prefix: bytes,
        log_file: bytes,
        filtered_file: bytes,
        filters: Sequence[bytes],
        aftermath_file: bytes,
    ) -> None: ...

class Command:
    def __init__(
        self, argv: Sequence[bytes], environment: Sequence[bytes], out: OutputRoute, err: OutputRoute, /
    ) -> None: ...

class Program:
    def __init__(self, argv: Sequence[bytes], environment: Sequence[bytes], stdin: int, /) -> None: ...

class Policy:
    def __init__(self, stall_notice: timedelta, stall_timeout: timedelta | None) -> None: ...

class Settings:
    def __init__(
        self,
        watch: bool,
        commands: Sequence[Command],
        store: Program | None,
        shared_memory: bool,
        observe: bool,
        policy: Policy,
        signals: Sequence[int],
        shutdown_timeout: timedelta,
    ) -> None: ...

class EventKind(Enum):
    message = 0
    warning = 1
    notice = 2
    verdict = 3
    regrouped = 4
    echo = 5
    rank_ended = 6
    ended = 7

class Event:
    kind: EventKind
    number: int
    dropped_before: int
    text: str
    about: dict[str, Any]
    details: list[dict[str, Any]]
    def format(self, source: Callable[[str, int], tuple[bytes, bytes]], footer: bytes, /) -> bytes: ...

class Supervisor:
    def __init__(self, settings: Settings, /) -> None: ...
    def next_event(self) -> Event: ...
    def say(self, text: bytes, /) -> None: ...
    def alert(self, program: Program, limit: timedelta, /) -> None: ...
    def finish(self) -> None: ...
