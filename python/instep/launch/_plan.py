"""What the command line asks the supervisor to start and watch."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from instep.launch._meeting import Meeting

# In a variable or the path of a log. The supervisor puts each attempt's number in its place.
ATTEMPT = "\0"
# In a prefix, on several hosts. The supervisor puts the rank in its place, which may change.
RANK = "\x01"


@dataclass(frozen=True)
class Output:
    """Where one stream of one rank goes. See OutputRoute in supervisor/output/relay.hpp."""

    console: bool = True
    prefix: str = ""
    log_file: Path | None = None
    filtered_file: Path | None = None
    filters: tuple[str, ...] = ()


@dataclass(frozen=True)
class Command:
    """A rank under `run`, or the command under `watch`, which keeps instep's own streams."""

    argv: list[str]
    environment: dict[str, str]
    stdout: Output = field(default_factory=Output)
    stderr: Output = field(default_factory=Output)


@dataclass(frozen=True)
class Guard:
    """The parts that are compiled against the user's torch."""

    library: Path
    store_server: Path


@dataclass(frozen=True)
class Policy:
    """The flags that `run` and `watch` share."""

    transport: Literal["auto", "gloo"] = "auto"
    stall_notice: float = 30
    stall_timeout: float | None = None  # None is the group's timeout, and 0 is never
    observe: bool = False
    on_verdict: str | None = None


@dataclass(frozen=True)
class Cluster:
    """This host's part in a job on several."""

    meeting: Meeting
    name: str
    store_host: str
    sign: Callable[[bytes], bytes]
    terms: dict[str, str]
    host_timeout: float | None  # None depends on whether there is a Job


@dataclass(frozen=True)
class Plan:
    mode: Literal["run", "watch"]
    commands: list[Command]  # this host's, in rank order
    run_id: str
    run_dir: Path
    shared_dir: Path  # holds the state; the run directory, or the one that holds those of several hosts
    guard: Guard
    policy: Policy
    signals: list[int]  # passed on to the commands
    shutdown_timeout: float  # from passing one on until SIGKILL
    max_restarts: int | None  # None where the user has not said
    may_fork: bool = False  # the ranks can come from a warm parent
    prepare_attempt: Callable[[int], None] = lambda _: None
    store_socket: socket.socket | None = None  # listens on MASTER_PORT, under `run` on the coordinator
    cluster: Cluster | None = None
    source: dict[str, str] = field(default_factory=dict)  # the variables that name the frozen source
