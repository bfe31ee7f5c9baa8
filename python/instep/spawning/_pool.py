"""The caller's hosts. Each serves one call at a time, and is kept for calls that would start alike."""

import atexit
import contextlib
import os
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

from instep.spawning import _wire
from instep.warm import without_late_variables

ENTRY = str(Path(__file__).with_name("_entry.py"))

_SECONDS_TO_END = 15
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


class Host:
    def __init__(self, inheritance: object) -> None:
        self.inheritance = inheritance
        self.served = False
        self.link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            for end in (self.link, theirs):
                end.settimeout(None)
            # It stays in our process group, so that the terminal's signals reach it.
            self.process = subprocess.Popen(
                [sys.executable, ENTRY], stdin=theirs.fileno(), env=_environment()
            )
        _all.add(self)
        _wire.send(self.link, {"caller": os.getpid(), "path": search_path()})

    def close(self) -> None:
        """Returns once its processes are gone."""
        _all.discard(self)
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)  # a forked child may hold a copy
        self.link.close()
        try:
            self.process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


_lock = threading.Lock()
_idle: list[Host] = []  # the most recently used is last
_all: set[Host] = set()


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def take(several_ranks: bool) -> Host:
    inheritance = _inheritance(several_ranks)
    with _lock:
        alike = [host for host in _idle if host.inheritance == inheritance]
        # Each holds a torch in memory, so only one of another kind is kept.
        surplus = [host for host in _idle if host not in alike][:-1]
        for host in (*alike[-1:], *surplus):
            _idle.remove(host)
    for host in surplus:
        host.close()
    return alike[-1] if alike else Host(inheritance)


def give_back(host: Host) -> None:
    host.served = True
    with _lock:
        _idle.append(host)


def _environment() -> dict[str, str]:
    variables = without_late_variables(os.environ) | _interpreter_options()
    if cache := os.environ.get("INSTEP_CACHE_DIR"):
        variables["INSTEP_CACHE_DIR"] = cache
    return variables


def _interpreter_options() -> dict[str, str]:
    """The caller's `python -O`, `-W` and the like, which mp.spawn also passes on."""
    options = {
        "PYTHONOPTIMIZE": sys.flags.optimize,
        "PYTHONDONTWRITEBYTECODE": sys.flags.dont_write_bytecode,
        "PYTHONNOUSERSITE": sys.flags.no_user_site,
        "PYTHONDEVMODE": int(sys.flags.dev_mode),
        "PYTHONUTF8": sys.flags.utf8_mode,
        "PYTHONFAULTHANDLER": int("faulthandler" in sys._xoptions),
        "PYTHONWARNINGS": ",".join(sys.warnoptions),
    }
    return {name: str(value) for name, value in options.items() if value}


def _inheritance(several_ranks: bool) -> object:
    """What a child would inherit from this thread now. Several ranks get OMP_NUM_THREADS=1 by default."""
    status = Path("/proc/thread-self/status").read_bytes().splitlines()
    return (
        _environment(),
        os.getcwd(),
        search_path(),
        [line for line in status if line.startswith((b"Umask", b"Uid", b"Gid", b"Cpus_allowed:"))],
        [resource.getrlimit(limit) for limit in _LIMITS],
        os.getpriority(os.PRIO_PROCESS, 0),
        several_ranks,
    )


def close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _forget() -> None:
    """In a forked child, whose children they are not."""
    global _lock
    _lock = threading.Lock()
    for host in _all:
        host.link.close()
        host.process.returncode = 0
    _all.clear()
    _idle.clear()


atexit.register(close_idle)
os.register_at_fork(after_in_child=_forget)
