"""`instep.spawn` and its exception."""

import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, Generic, Literal, TypeVar, overload

from instep.cli import _policy, _ranks
from instep.cli._parser import Flag
from instep.spawning._exchange import Exchange

T = TypeVar("T")

_OPTIONS: dict[str, Flag[Any]] = {
    flag.name.replace("-", "_"): flag
    for flag in (*_policy.OWN_FLAGS, _policy.MAX_RESTARTS, _policy.SHUTDOWN_TIMEOUT)
}


class JobFailed(RuntimeError):
    """`verdict` is the content of verdict.json, or None if the job got a signal or could not start."""

    __module__ = "instep"

    def __init__(
        self, message: str, verdict: dict[str, Any] | None = None, run_dir: str | None = None
    ) -> None:
        super().__init__(message)
        self.verdict = verdict
        self.run_dir = run_dir


class SpawnedJob(Generic[T]):
    """What `spawn(..., join=False)` returns."""

    def __init__(self, exchange: Exchange, daemon: bool) -> None:
        self._exchange = exchange
        self._outcome: Future[list[T]] = Future()
        self._launched = threading.Event()
        threading.Thread(target=self._follow, name="instep.spawn", daemon=daemon).start()

    def pids(self) -> list[int]:
        self._launched.wait()
        return list(self._exchange.pids)

    def join(self, timeout: float | None = None) -> bool:
        """Returns whether all ranks have finished. Raises `JobFailed`."""
        if wait([self._outcome], timeout).done:
            self._outcome.result()
        return self._outcome.done() and self._outcome.exception() is None

    def results(self) -> list[T]:
        """Waits for them. Raises `JobFailed`."""
        return self._outcome.result()

    def _follow(self) -> None:
        try:
            self._outcome.set_result(_results(*self._exchange.wait(self._launched.set)))
        except BaseException as error:
            self._outcome.set_exception(error)
        self._launched.set()


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: Literal[True] = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: object,
) -> list[T]: ...


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    *,
    join: Literal[False],
    daemon: bool = False,
    start_method: str = "spawn",
    **options: object,
) -> SpawnedJob[T]: ...


def spawn(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: object,
) -> list[T] | SpawnedJob[T]:
    """Runs `fn(rank, *args)` in `nprocs` supervised processes, and returns their results in rank order.

    The ranks get torchrun's variables, with a free port. `options` are flags of `instep run`, such as
    `max_restarts=2` or `no_warm=True`. As in `mp.spawn`, `start_method` changes nothing. With `daemon`,
    the caller's exit does not wait for a job that it has not joined. Raises `JobFailed`.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(
            'each rank imports the main script; call instep.spawn under `if __name__ == "__main__":`'
        )
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if start_method not in ("spawn", "fork", "forkserver"):
        raise ValueError(f"start_method: {start_method!r} is not spawn, fork or forkserver")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not {type(args).__name__}; for one argument, write args=(value,)"
        )
    _check("nprocs", _ranks.SIZE, str(operator.index(nprocs)))
    exchange = Exchange(fn, tuple(args), int(nprocs), _flags(options))
    return _results(*exchange.wait()) if join else SpawnedJob(exchange, daemon)


def _flags(options: dict[str, object]) -> list[str]:
    flags = []
    for name, value in options.items():
        if (flag := _OPTIONS.get(name)) is None:
            raise TypeError(f"instep.spawn has no option {name!r}; it has {', '.join(_OPTIONS)}")
        if flag.value_name is None:
            flags += [f"--{flag.name}"] if value else []
        elif value is not None:
            text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
            _check(name, flag, text)
            flags.append(f"--{flag.name}={text}")
    return flags


def _check(name: str, flag: Flag[Any], text: str) -> None:
    try:
        flag.convert(text)
    except ValueError as error:
        raise ValueError(f"{name}: {text!r} {error}") from None


def _results(answer: dict[str, Any], results: list[T]) -> list[T]:
    status, run_dir = answer["status"], answer.get("run_dir")
    if status == 0:
        return results
    if "refused" in answer:
        raise (ValueError if status == 2 else JobFailed)(answer["refused"])
    if status > 128:
        raise JobFailed(f"the job was stopped by {signal.Signals(status - 128).name}", None, run_dir)
    if not answer.get("verdict"):
        raise JobFailed("the job failed" if run_dir else "the job's supervisor has died", None, run_dir)
    message = answer["text"].removeprefix("instep: ").rstrip()
    if answer["traceback"]:
        message += f"\n\n{answer['traceback'].rstrip()}"
    raise JobFailed(message, answer["verdict"], run_dir)
