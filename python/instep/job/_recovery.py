"""What follows a lost step, once its calls are drained."""

import torch.distributed as dist

from instep._core import ECHO_PREFIX, Fault, Reaction, Refused, Skips
from instep.job import _torch
from instep.job._progress import Progress
from instep.job._state import State
from instep.job._team import tell
from instep.rank import _replicas

_SHORTFALLS = {
    Fault.FEWER_PASSES: "it left out a forward or backward pass that another rank made",
    Fault.FEWER_UPDATES: "it left out an update that another rank made",
}


class StepFailed(RuntimeError):
    """Ends the attempt. Unlike a refusal, it lets the job start again."""


def require_undoable(state: State, cause: str) -> None:
    if state.sharded_by:
        raise StepFailed(
            f"a step with sharded state ({state.sharded_by}) cannot be skipped. It failed: {cause}"
        )
    if any(map(_torch.has_stateful_hook, state.ddps)):
        raise Refused(f"a step cannot be skipped if DDP's communication hook has state. It failed: {cause}")


def reset_models(job: Progress) -> None:
    for ddp, graph in zip(job.state.ddps, job.snapshot.graphs_to_learn, strict=True):
        # Ranks with different layouts would add up each other's gradients crosswise, with no error.
        job.history = hash((job.history, _torch.layout_of(ddp), ddp.require_forward_param_sync))
        _torch.reset_reducer(ddp, graph)
    _replicas.count_from(job.step_count)


def account_for(job: Progress, fault: Fault, cause: str, filler: bool) -> None:
    """Logs the skip, on the rank whose fault it is, and ends a job that skips too much."""
    rank, cause = job.link.rank, _SHORTFALLS.get(fault, cause)
    if fault != Fault.NONE:
        epoch = job.epoch if job.in_epoch else None
        place = "a filler" if filler else f"batch {job.batch_index}"
        place += "" if epoch is None else f" in epoch {epoch}"
        details = {"rank": rank, "step": job.step_count, "epoch": epoch, "batch": job.batch_index}
        tell("skip", f"rank {rank} skips {place}: {cause}", **details, filler=filler, cause=cause)
    reaction = job.skips.add(job.step_count)
    if reaction == Reaction.WARN and rank == 0:
        tell(
            "warning",
            f"warning: {job.skips.in_window} steps within {Skips.WINDOW:,} were lost, which is over 1%",
        )
    if reaction == Reaction.GIVE_UP:
        text = f"{job.skips.in_a_row} steps in a row have failed, more than max_skips={job.max_skips}"
        if fault == Fault.NONE:
            raise dist.DistBackendError(ECHO_PREFIX + text) from None
        raise Refused(f"{text}. The last: {cause}")
