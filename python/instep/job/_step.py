"""`with job.step():`, the transaction."""

import contextlib
import sys
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from instep._core import Fault, Refused
from instep.job import _failures, _fillers, _hooks, _recovery, _torch
from instep.job._checks import GradientWatch, is_thorough
from instep.job._failures import Lost
from instep.job._metrics import Records, as_number
from instep.job._progress import Progress
from instep.job._snapshot import EntryCopy

_BROKEN = "a step failed and could not be skipped"


class Turn:
    """A batch that is out, and what has become of its step."""

    real: list[int] | None = None  # the ranks with data, if others run fillers
    filler = False
    length = 1  # how many batches it has
    ran_out = False  # this rank's iterable has ended
    stepped = False
    committed = False
    lost = False
    dropped = False
    accumulating = False  # DDP's sync is off because of `accumulate=`
    # Across hosts, where a step's votes can stand in for the meeting after it.
    expects_more = False  # by its length, this rank's iterable has another batch
    promised = False  # all ranks have voted that they will go on
    retracts = False  # this rank has broken that promise, so the step must not count

    def __init__(self, job: Progress) -> None:
        self.job = job
        self.began = time.monotonic()
        # They begin with the turn, since the program may run its backward pass before the block.
        self.weights: contextlib.ExitStack | None = None

    def stop_weighing(self) -> None:
        if self.weights:
            self.weights.close()


class Step:
    """All ranks commit it, or none does."""

    committed = False
    """After the block: the update was applied."""
    filler = False
    """This rank has run out of data, and its batch has weight zero."""

    _ended = False
    _agreed = False
    _depth = 0  # of optimizers that call each other
    _skip_reason: str | None = None
    _hooks: contextlib.ExitStack | None = None
    _gradient_watch: GradientWatch | None = None

    def __init__(self, job: Progress, undo: bool) -> None:
        self._job = job
        self._undo = undo
        self._updates: list[int] = []
        self._records: Records = []
        self._unsynced: set[DDP] = set()

    def skip(self, reason: object = "step.skip()") -> NoReturn:
        """Fails the step on all ranks, drops this rank's batch, and leaves the block."""
        if _hooks.here.step is not self:
            raise Refused("step.skip() must be inside its `with job.step():`")
        if self._agreed:
            raise Refused(
                "step.skip() comes after the step's update. Call it before, or use job.step(undo=True)"
            )
        self._skip_reason = _failures.shortened(str(reason))
        _recovery.require_undoable(self._job.state, self._skip_reason)
        self._job.link.transaction.fail(True)
        raise Lost

    def record(self, weight: float | torch.Tensor = 1, **values: float | torch.Tensor) -> None:
        """Adds to `job.metrics()`, if the step commits and the batch is no filler."""
        record = as_number("weight", weight), {name: as_number(name, it) for name, it in values.items()}
        if isinstance(record[0], float) and not record[0] >= 0:
            raise ValueError(f"step.record: weight must not be negative, but is {weight}")
        if not self._ended:
            self._records.append(record)
        elif self.committed and not self.filler:
            self._job.metrics.add([record])

    def __enter__(self) -> Self:
        job = self._job
        if _hooks.here.step is not None:
            raise Refused("steps cannot be nested")
        job.make_ready("job.step()")
        self._turn = turn = self._take_turn()
        self.filler = turn.filler
        self._entry_copy = EntryCopy(job.state) if self._undo and not job.state.sharded_by else None
        thorough = is_thorough(job.step_count)
        if not self._undo:
            job.parameter_watch.begin(thorough)
        if thorough or len(job.last_updates) < len(job.state.optimizers):
            self._add_hooks(thorough)
        if self._undo:
            job.entry_copy = self._entry_copy
            self._job.allow_updates()
        self._first_node = _torch.next_node_number()
        self._grad_enabled = torch.is_grad_enabled()
        job.link.transaction.begin()
        _hooks.here.step = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        try:
            if error is not None:
                return self._end_with(error, sys._getframe(1))
            try:
                self._agree(block_ended=True)
            except BaseException as late:
                if not self._end_with(late, sys._getframe(1)):
                    raise
            else:
                self._commit(finished=True)
            return False
        finally:
            self._ended = True
            self._entry_copy = None
            _hooks.here.step = None
            self._job.link.transaction.leave()
            self._turn.stop_weighing()
            if self._hooks:
                self._hooks.close()

    def _take_turn(self) -> Turn:
        for turn in _hooks.turns:
            if turn.job is self._job:
                if turn.stepped:
                    raise Refused(
                        "a batch takes only one step. Put all its updates in one `with job.step(undo=True):`"
                    )
                turn.stepped = True
                return turn
        raise Refused("job.step() must be inside a loop over job.batches(...), such as job.batches(range(n))")

    def _add_hooks(self, thorough: bool) -> None:
        job, state = self._job, self._job.state
        with contextlib.ExitStack() as hooks:
            idle = [it for it in range(len(state.optimizers)) if thorough or it not in job.last_updates]
            self._gradient_watch = GradientWatch(state, idle, hooks)
            self._hooks = hooks.pop_all()

    def _before_forward(self, ddp: DDP) -> None:
        if id(ddp) not in self._job.state.ddp_ids:
            raise Refused(
                _missing(f"DDP model ({type(ddp.module).__name__})", "the wrapper, not its `.module`")
            )
        if self._turn.accumulating:
            if torch.is_grad_enabled():
                self._unsynced.add(ddp)
        elif self._unsynced and torch.is_grad_enabled():
            self._unsynced.discard(ddp)

    def _begin_update(self, optimizer: object, scaler: object = None) -> None:
        if self._depth == 0:
            if scaler is not None and scaler not in self._job.state.scalers:
                raise Refused(_missing("GradScaler", "it"))
            self._reach_update(self._number_of(optimizer))
        self._depth += 1

    def _begin_update_with(self, optimizer: object, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The gradients come only from the closure's first evaluation."""
        pending = [] if self._depth else [self._number_of(optimizer)]
        self._depth += 1

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if pending:
                self._reach_update(pending.pop())
            return loss

        untraced: Callable[..., Any] = torch.compiler.disable(evaluate, recursive=False)
        return untraced

    def _end_update(self) -> None:
        self._depth -= 1

    def _number_of(self, optimizer: object) -> int:
        number = self._job.state.optimizer_numbers.get(id(optimizer))
        if number is None:
            raise Refused(_missing(f"optimizer ({type(optimizer).__name__})", "it"))
        return number

    def _reach_update(self, optimizer: int) -> None:
        if self._gradient_watch:
            self._gradient_watch.check(optimizer)
        for ddp in self._unsynced:
            if not set(ddp.parameters()).isdisjoint(self._job.state.optimized[optimizer]):
                raise Refused(
                    "the ranks' gradients were not synced, since the model did not run on the last batch of "
                    "the sequence. With accumulate=, go through the whole sequence before the update"
                )
        self._updates.append(optimizer)
        if self._undo:
            self._job.allow_updates()
        else:
            self._agree(block_ended=False)

    def _agree(self, *, block_ended: bool) -> None:
        if self._agreed:
            return
        job = self._job
        if not self._undo:
            job.parameter_watch.check()
        for ddp in job.state.ddps:
            try:
                _torch.require_finished_backward(ddp)
            except RuntimeError:
                if job.link.transaction.lost():  # the program may have caught the echo
                    raise Lost from None
                if self._updates:
                    raise
                self.skip("it left the block with a backward pass unfinished")
        digest = hash((*self._updates, *job.state.shared_rates())) if self._updates else 0
        if job.custody:
            job.custody.recorder.at_vote(self._turn, self._records)
        turn, transaction = self._turn, job.link.transaction
        if spans_hosts := job.link.spans_hosts:
            promises = turn.expects_more and not turn.real and job.can_promise()
            transaction.look_ahead(promises, turn.retracts, job.history % 2**64)
        job.deciding = True
        try:
            if not transaction.agree(len(self._updates), digest % 2**64, block_ended):
                raise Lost
            self._job.allow_updates()
        finally:
            job.deciding = False
        self._agreed = True
        if spans_hosts:
            turn.promised = transaction.all_promise()

    def _commit(self, *, finished: bool) -> None:
        job, turn = self._job, self._turn
        if self._depth:
            job.link.broken_by = "an update failed part of the way, so this rank's model is in no known state"
            if finished:
                job.link.make_ready()
            return
        self.committed = turn.committed = True
        job.unmended = turn.real
        if self._records and not self.filler:
            job.metrics.add(self._records)
        job.count_step()
        job.last_updates = self._updates
        job.history = hash((job.history, finished, *self._updates))
        # A block that was cut short may have had more to change.
        job.updating = not finished
        if turn.real:
            # If a peer has died, the next resume point says so. The code up to there should still run.
            with contextlib.suppress(dist.DistBackendError):
                _fillers.mend_buffers(job.state, job.link, turn.real, job.snapshot.buffers)
                job.unmended = None

    def _end_with(self, error: BaseException, frame: FrameType) -> bool:
        """Returns whether the step is lost, and has taken the exception with it."""
        job = self._job
        skippable = _failures.is_skippable(error, job.skip_on)
        if self._agreed:
            if skippable:
                error.add_note("The step cannot be skipped after its update has begun, unless undo=True.")
            self._commit(finished=False)
            return False
        is_echo = isinstance(error, Exception | Lost) and not isinstance(error, Refused)
        cause = self._skip_reason or _failures.describe(error)
        if not skippable and not (is_echo and job.link.transaction.lost()):
            self._abandon(cause)
            return False
        try:
            self._fail(cause, skippable)
            if not self._undo:
                job.parameter_watch.check()
            # Before the drain, which needs memory too.
            _failures.release_tensors(error, frame, job.state.submodules, self._first_node)
            fault = job.link.transaction.settle()
            self._put_back()
            self._conclude(fault, cause)
        except BaseException as fatal:
            fatal.__suppress_context__ |= isinstance(error, Lost)
            raise
        return True

    def _abandon(self, cause: str) -> None:
        """Draining would hold up the exception's verdict, so it waits until the program goes on."""
        link = self._job.link

        def finish() -> None:
            self._fail(cause, True)
            self._conclude(link.transaction.settle(), cause)

        try:
            self._put_back()
            # On a device that may be queued behind a collective, so a donor still needs the copy.
            if self._job.state.device.type == "cpu" or not self._entry_copy:
                self._release_copy()
            link.unfinished = finish
        except Exception:
            link.broken_by = _BROKEN

    def _fail(self, cause: str, own_fault: bool) -> None:
        job = self._job
        job.link.broken_by = _BROKEN  # until `_conclude`
        _recovery.require_undoable(job.state, cause)
        job.link.transaction.fail(own_fault)
        for parameter in job.state.parameters:
            parameter.grad = None

    def _put_back(self) -> None:
        if self._entry_copy:
            self._entry_copy.restore()
        self._job.snapshot.restore()
        torch.set_grad_enabled(self._grad_enabled)

    def _release_copy(self) -> None:
        if self._job.entry_copy:
            self._job.end_update()
        self._job.updating = False

    def _conclude(self, fault: Fault, cause: str) -> None:
        job, turn = self._job, self._turn
        self._release_copy()
        _recovery.reset_models(job)
        turn.lost, turn.dropped = True, fault not in (Fault.NONE, Fault.RETRACTED)
        job.link.broken_by = ""
        if fault != Fault.RETRACTED:
            job.summary.note_skip(time.monotonic() - turn.began)
            _recovery.account_for(job, fault, cause, self.filler)


def _missing(what: str, instruction: str) -> str:
    return f"a {what} is used in a step, but is not in the Job's state; add {instruction} there"
