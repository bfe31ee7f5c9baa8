"""The process that supervises a caller's jobs, one at a time, and keeps the warm parent between them."""

import os
import select
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from typing import Any

from instep._core import Keeper
from instep.cli import _policy, _run
from instep.cli._parser import parse
from instep.launch._guard import ensure_guard
from instep.launch._interrupts import Interrupted, interruptible
from instep.launch._keeper import under_keeper
from instep.launch._messages import LaunchError
from instep.launch._supervise import Warmth, run
from instep.spawning import _wire
from instep.warm import _record, change_environment, differences, without_late_variables

_MOST_TRACEBACK = 16_000


def run_host() -> int:
    link = socket.socket(fileno=os.dup(0))
    _use_streams({0: None})
    greeting, _ = _wire.receive(link)
    if greeting is None:
        return 0
    sys.path += [entry for entry in greeting["path"] if entry not in sys.path]
    try:
        with interruptible():
            ensure_guard()
    except LaunchError as error:
        _wire.send(link, {"refused": str(error), "status": error.status})
        return error.status
    except Interrupted as interruption:
        return interruption.status
    # Whoever reads the caller's output must not wait for us.
    _use_streams({1: None, 2: None})

    def serve(keeper: Keeper, scratch: str) -> int:
        return _Host(link, keeper, scratch).serve()

    return under_keeper(_policy.SIGNALS.default, serve, greeting["caller"])


class _Host:
    def __init__(self, link: socket.socket, keeper: Keeper, scratch: str) -> None:
        self._link = link
        self._keeper = keeper
        self._scratch = scratch
        self._warmth: Warmth | None = None
        self._forking_works = True
        self._environment = without_late_variables(os.environ)

    def serve(self) -> int:
        while self._await_call():
            request, streams = _wire.receive(self._link)
            if request is None:
                break
            _use_streams(dict(enumerate(streams, 1)))
            _wire.send(self._link, {"supervisor": os.getpid()})
            try:
                answer = self._run(request)
            except LaunchError as error:
                answer = {"refused": str(error), "status": error.status}
            _use_streams({1: None, 2: None})
            shutil.rmtree(self._scratch, ignore_errors=True)
            _wire.send(self._link, answer)
        return 0

    def _await_call(self) -> bool:
        while True:
            ready = select.select([self._link.fileno(), *self._keeper.descriptors()], [], [])[0]
            # Between calls, Ctrl-C is meant for the caller alone.
            if set(self._keeper.take_signals()) - {signal.SIGINT} or self._keeper.gone:
                return False
            if self._link.fileno() in ready:
                return True

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        change_environment(differences(os.environ, self._environment | request["variables"]))
        sys.argv[1:] = request["arguments"]
        with ExitStack() as held:
            options = parse(_run.SYNTAX, request["arguments"])
            plan = _run.prepare(options, held, request["search_path"], one_host=True)
            if plan.may_fork and self._warmth is None:
                self._warmth = Warmth(plan)
                self._warmth.parent.start()  # from this thread, which outlives each job's
            warmth = self._warmth if plan.may_fork and self._forking_works else None
            outcome = run(plan, self._keeper, self._scratch, warmth, self._tell_pids, self._tell_event)
        verdict = outcome.verdict
        return {
            "status": outcome.status,
            "run_dir": str(plan.run_dir),
            "verdict": verdict and verdict.fields,
            "text": verdict and verdict.text.decode(errors="replace"),
            "traceback": verdict and verdict.traceback[-_MOST_TRACEBACK:],
            "stale": warmth is not None and self._needs_new_parent(warmth),
        }

    def _needs_new_parent(self, warmth: Warmth) -> bool:
        if warmth.parent.ended:
            self._forking_works = not _record.has_mark(warmth.record, _record.UNUSABLE)
            return self._forking_works
        return _record.has_mark(warmth.record, _record.STALE)

    def _tell_pids(self, pids: list[int]) -> None:
        _wire.send(self._link, {"pids": pids})

    def _tell_event(self, event: str, text: str, details: dict[str, Any]) -> None:
        with suppress(ConnectionError):  # the job stops when its caller has gone
            _wire.send(self._link, {"event": [event, text, details]})


def _use_streams(sources: dict[int, int | None]) -> None:
    """None stands for /dev/null. The sources are closed."""
    for number, source in sources.items():
        opened = os.open(os.devnull, os.O_RDWR) if source is None else source
        if opened != number:
            os.dup2(opened, number)
            os.close(opened)
