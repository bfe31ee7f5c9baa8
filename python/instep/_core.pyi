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
    def make_team(self, handle: int, /) -> Team | None: ...
    def note(self, event: str, text: bytes, details: str, /) -> None: ...
    def note_exit_call(self) -> None: ...
    def note_return(self) -> None: ...
    def may_leave(
        self, threads: Sequence[int], children: Sequence[int], names: Sequence[bytes], /
    ) -> bool: ...
    def exit(self, failed: bool, /) -> None: ...

class Refused(RuntimeError): ...

class JobCall(Enum):
    START = 0
    EPOCH = 1
    LOOP = 2
    FIRST_BATCH = 3
    BATCH = 4
    FILLER = 5
    SAVE = 6
    ONCE = 7
    EVALUATE = 8
    METRICS = 9

class PlanKind(Enum):
    UNEVEN = 1
    RAN_OUT = 2
    STOP = 3
    SIGNALLED = 4
    DIVERGED = 5

class Fault(Enum):
    NONE = 0
    FAILED = 1
    FEWER_PASSES = 2
    FEWER_UPDATES = 3

class Reaction(Enum):
    GO_ON = 0
    WARN = 1
    GIVE_UP = 2

class Plan:
    kind: PlanKind
    real: list[int]
    needs_loan: bool
    filler_length: int
    signal: int

class Skips:
    WINDOW: int
    in_a_row: int
    in_window: int
    def __init__(self, max_in_a_row: int, /) -> None: ...
    def add(self, committed: int, /) -> Reaction: ...

class Team:
    rank: int
    size: int
    def exchange(self, call: JobCall, data: bytes, /) -> list[bytes]: ...
    def meet(
        self, call: JobCall, history: int, batches: int, has_filler: bool, stops: bool, signal: int, /
    ) -> Plan | None: ...

class Transaction:
    def __init__(self, team: Team, /) -> None: ...
    def begin(self) -> None: ...
    def agree(self, updates: int, optimizers: int, block_ended: bool, /) -> bool: ...
    def lost(self) -> bool: ...
    def fail(self, own_fault: bool, /) -> None: ...
    def settle(self) -> Fault: ...
    def leave(self) -> None: ...

FIRST_REACH: int

class OfferStage(Enum):
    INTERRUPTED = 0
    AT_REST = 1
    UNABLE = 2
    GIVEN = 3

class OfferAnswer(Enum):
    WAIT = 0
    GIVE = 1
    DONE = 2

class Shelf:
    descriptor: int
    def put(
        self,
        point: int,
        step_count: int,
        at_vote: bool,
        strings: list[bytes],
        addresses: list[int],
        sizes: list[int],
        /,
    ) -> None: ...

def read_shelves(
    descriptors: Sequence[int], step_count: int, /
) -> tuple[int, list[list[list[bytes] | None]]] | None: ...
def join_circle(member: Member, in_group: bool, /) -> int: ...
def open_job(member: Member, name: bytes, advice: bytes, /) -> tuple[int, int]: ...
def deposit(member: Member, name: bytes, path: bytes, reach: int, memory: int, /) -> None: ...
def offer(member: Member, stage: OfferStage, reach: int, /) -> OfferAnswer: ...
def show_reach(member: Member, reach: int, /) -> None: ...
def on_verdict(member: Member, action: Callable[[], None], /) -> None: ...
def die_on_sigterm() -> None: ...
def set_alone(alone: bool, /) -> None: ...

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

class Keeper:
    gone: bool
    def __init__(self, signals: Sequence[int], /) -> None: ...
    def keep(self, supervisor: int, owner: int, /) -> int: ...
    def become_supervisor(self) -> None: ...
    def descriptors(self) -> list[int]: ...
    def take_signals(self) -> list[int]: ...

class WarmParent:
    ended: bool
    def __init__(self, program: Program, /) -> None: ...
    def start(self) -> None: ...

def fork_for(subreaper: int, /) -> bool: ...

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
        shutdown_timeout: timedelta,
        max_restarts: int | None,
        warm_parent: WarmParent | None,
    ) -> None: ...

class EventKind(Enum):
    message = 0
    warning = 1
    notice = 2
    verdict = 3
    regrouped = 4
    echo = 5
    note = 6
    rank_ended = 7
    restarting = 8
    launched = 9
    ended = 10

class Event:
    kind: EventKind
    number: int
    dropped_before: int
    text: str
    name: str
    fields: str
    about: dict[str, Any]
    details: list[dict[str, Any]]
    def format(self, source: Callable[[str, int], tuple[bytes, bytes]], footer: bytes, /) -> bytes: ...

class Supervisor:
    def __init__(self, settings: Settings, keeper: Keeper, /) -> None: ...
    def next_event(self) -> Event: ...
    def say(self, text: bytes, /) -> None: ...
    def alert(self, program: Program, limit: timedelta, /) -> None: ...
    def settle_output(self) -> None: ...
    def take_copies(self) -> list[tuple[int, str]]: ...
    def dropped_bytes(self) -> int: ...
    def finish(self) -> None: ...

class TooLarge(Exception): ...

class Search:
    def __init__(self, roots: list[str], skipped: list[str], home: str, /) -> None: ...

class Snapshot:
    def __init__(self, folder: str, launched: int, /) -> None: ...
    def real_path(self, path: str, /) -> str: ...
    def has_file(self, path: str, /) -> bool: ...
    def has_folder(self, path: str, /) -> bool: ...
    def differs(self, path: str, /) -> bool: ...
    def is_foreign_addition(self, path: str, /) -> bool: ...
    def claim_notice_of_edit(self, path: str, /) -> bool: ...
    def note_load(self, path: str, /) -> bool: ...
    def may_use_bytecode(self, path: str, /) -> bool: ...
    def runs_edited_file(self) -> bool: ...
    def read(self, path: str, /) -> bytes | None: ...
    def cover(self, search: Search, /) -> None: ...
    def watch_writes(self) -> None: ...

def freeze(folder: str, search: Search, earlier: str, /) -> None: ...
def read_frozen(folder: str, launched: int, path: str, /) -> bytes | None: ...
def calling_result_of(prepare: Callable[[], Callable[[], object]], /) -> Callable[..., object]: ...
