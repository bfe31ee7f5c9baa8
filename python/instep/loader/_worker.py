"""What a worker process does."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from instep._core import BOOTING, LOADING, STARTING, Worker
from instep.loader import _seeds, _torch
from instep.loader._making import IndexedMaker, Mark, Recipe, StreamMaker
from instep.loader._packing import Packer

_MOST_TRACED_LINES = 5000


class Opening(NamedTuple):
    """What tells one pass of the same workers from another."""

    serial: int
    key: int  # of its seeds
    pipe_seed: int | None


@dataclass
class Suspicions:
    """What the workers before have shown about one batch."""

    number: int = -1
    left_out: set[int] = field(default_factory=set)  # positions
    failures: int = 0
    traced: int | None = None  # the position at which one has ended and left no stack


@dataclass(frozen=True)
class Brief:
    recipe: Recipe
    worker_init_fn: Callable[[int], object] | None
    number: int
    workers: int
    rank_and_ranks: tuple[int, int]
    base_seed: int
    # These are of the pass that is under way.
    serial: int
    mark: Mark
    suspicions: Suspicions


class Raised(NamedTuple):
    """Stands for a batch that could not be made."""

    wrapper: _torch.ExceptionWrapper


def work(descriptors: list[int], read_brief: Callable[[], Brief], forked: bool) -> None:
    worker = Worker(descriptors)
    worker.end_with_rank()
    worker.keep_freed_memory()
    for descriptor in descriptors:
        os.close(descriptor)
    # Ctrl-C reaches the whole process group, and is the rank's to answer.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    faulthandler.enable(worker.begin_last_words(), all_threads=False)
    # The collector would otherwise copy each page that holds one of the rank's objects.
    gc.freeze()
    packer = Packer(worker)
    position = memoryview(worker.position()).cast("q")
    try:
        position[0] = BOOTING
        brief = read_brief()
        worker.note_progress()
        position[0] = STARTING
        _torch.become_worker(
            brief.number, brief.workers, brief.base_seed, brief.recipe.dataset, forked=forked
        )
        answer = _Shift(worker, packer, position, brief).answer
    except Exception:
        failure = _raised("in a DataLoader worker process, at its start")

        def answer(task: bytes) -> None:
            packer.send((failure, (), None))

    while (task := worker.next_task()) is not None:
        answer(task)


class _Shift:
    def __init__(self, worker: Worker, packer: Packer, position: Any, brief: Brief) -> None:
        self._worker, self._packer, self._position, self._brief = worker, packer, position, brief
        self._serial: int | None = None
        self._maker: IndexedMaker | StreamMaker | None = None
        self._sent_random: object = None
        recipe, (rank, ranks) = brief.recipe, brief.rank_and_ranks
        self._iterable = recipe.iterable
        _torch.stack_tensors_with(packer.stack)
        _torch.shard_pipe(recipe.dataset, brief.number * ranks + rank, brief.workers * ranks)
        # An indexed batch is the same whichever worker makes it.
        root = brief.base_seed + brief.number * self._iterable
        self._seeder = _seeds.Seeder(
            root, lambda: brief.worker_init_fn and brief.worker_init_fn(brief.number)
        )

    def answer(self, task: bytes) -> None:
        index = maker = None
        try:
            opening, number, index = pickle.loads(task)
            if opening[0] != self._serial:
                self._open(Opening(*opening))
            maker = self._maker
            assert maker is not None
            maker.skipped.clear()
            if not self._iterable:
                self._batch = opening[1], number
                self._seeder.seed(*self._batch)
            if number == self._brief.suspicions.number and self._serial == self._brief.serial:
                batch = self._make_suspect(maker, index)
            else:
                batch = maker.make(index)
            self._packer.send((batch, maker.skipped, self._mark(maker)))
        except Exception:
            at = maker.name(index) if maker else "its start"
            raised = _raised(f"in DataLoader worker process {self._brief.number}, at {at}")
            mark = None
            self._sent_random = None
            with contextlib.suppress(Exception):
                mark = maker and self._mark(maker)
            self._packer.send((raised, maker.skipped if maker else (), mark))

    def _open(self, opening: Opening) -> None:
        recipe, position = self._brief.recipe, self._position
        mark = self._brief.mark
        if opening.serial != self._brief.serial:
            mark = mark.for_next_pass() if self._serial is None else Mark()
        self._sent_random = None
        if not self._iterable:
            self._maker = IndexedMaker(recipe, position, mark, self._start_over)
        else:
            # A worker's first pass draws what torch's would.
            if opening.key:
                self._seeder.seed(opening.key, 0)
            _torch.seed_pipe(recipe.dataset, opening.pipe_seed)
            self._maker = stream = StreamMaker(recipe, position, mark)
            stream.catch_up(mark, self._worker.note_progress)
            if mark.random:
                _seeds.restore(mark.random)
        self._serial = opening.serial
        position[0] = LOADING

    def _start_over(self) -> None:
        self._worker.note_progress()
        self._seeder.seed(*self._batch)

    def _make_suspect(self, maker: IndexedMaker | StreamMaker, index: Any) -> Any:
        suspicions = self._brief.suspicions
        with contextlib.ExitStack() as stack:
            if suspicions.traced is not None:
                stack.enter_context(_tracing(self._worker, suspicions.traced))
            # Each sample has the whole timeout, so that none is blamed for the time of those before it.
            maker.before_sample = self._worker.note_progress
            stack.callback(setattr, maker, "before_sample", None)
            return maker.make(index, suspicions.left_out, singly=True)

    def _mark(self, maker: IndexedMaker | StreamMaker) -> tuple[Any, ...] | None:
        if (mark := maker.mark()) is None:
            return None
        # Any other is read again from its start, and so draws the same numbers again.
        resumes = isinstance(maker, StreamMaker) and maker.knows_its_place
        if resumes and (random := _seeds.snapshot()) is not self._sent_random:
            self._sent_random = random
            mark = mark._replace(random=random)
        return tuple(mark)


def _raised(where: str) -> Raised:
    wrapper = _torch.ExceptionWrapper(where=where)
    try:
        pickle.dumps(wrapper)
    except Exception:
        wrapper.exc_type = RuntimeError
    return Raised(wrapper)


@contextlib.contextmanager
def _tracing(worker: Worker, sample: int) -> Iterator[None]:
    """SIGKILL and `os._exit` leave no stack, so it is written before each of that sample's first lines."""
    position = memoryview(worker.position()).cast("q")
    lines = 0

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal lines
        if position[0] != sample or lines >= _MOST_TRACED_LINES:
            if lines:
                sys.settrace(None)
                worker.begin_last_words()
            return None
        if event == "line":
            lines += 1
            text = "".join(
                f'  File "{at.f_code.co_filename}", line {line} in {at.f_code.co_name}\n'
                for at, line in traceback.walk_stack(frame)
            )
            os.write(worker.begin_last_words(), text.encode(errors="backslashreplace")[:30000])
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
        worker.begin_last_words()
