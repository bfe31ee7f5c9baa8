"""Makes a step in which some ranks run fillers come out as if only the others had run."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from instep._core import JobCall, Refused
from instep.job import _parcels, _torch
from instep.job._copies import Tensors, put_back
from instep.job._state import State
from instep.job._team import Link


def weigh_gradients(state: State, link: Link, real: list[int], hooks: contextlib.ExitStack) -> None:
    """Each gradient is weighed as it arrives, so that DDP's mean over all ranks is the one over `real`."""
    owners = {id(it): (it, None) for parameters in state.optimized for it in parameters}
    reduced: dict[int, tuple[torch.Tensor, float | None]] = {}
    for ddp in state.ddps:
        members = dist.get_process_group_ranks(ddp.process_group)
        if not (with_data := set(members).intersection(real)):
            raise Refused(
                f"ranks {members} share a DDP model and have all run out of data, while others go on"
            )
        ignored = _torch.ignored_by(ddp)
        reduced |= {
            id(it): (it, len(members) / len(with_data)) for it in ddp.parameters() if id(it) not in ignored
        }
    for parameter, weight in (owners | reduced).values():
        if not (parameter.is_floating_point() or parameter.is_complex()) or parameter.is_inference():
            continue
        if link.rank in real:
            hook = functools.partial(_scaled, weight or link.size / len(real))
        else:
            hook = functools.partial(_nothing, weight is not None)
        hooks.enter_context(_torch.before_accumulation(parameter, hook))


def _scaled(weight: float, gradients: _torch.Gradients) -> _torch.Gradients:
    return tuple(None if gradient is None else gradient * weight for gradient in gradients)


def _nothing(reduced_by_ddp: bool, gradients: _torch.Gradients) -> _torch.Gradients:
    """Not a product with zero, which a NaN would survive.

    With no gradient at all, DDP counts the parameter as unused here. An optimizer then leaves one alone that
    only fillers have used.
    """
    return tuple(
        None
        if gradient is None or (reduced_by_ddp and not gradient.is_sparse)
        else torch.zeros_like(gradient)
        for gradient in gradients
    )


def mend_buffers(state: State, link: Link, real: list[int], before: Tensors) -> None:
    if link.rank not in real:
        # An average may have copied the filler's statistics too.
        norms = (it for it in state.submodules if getattr(it, "track_running_stats", False))
        before.restore(holders_of_trained_buffers(state) | {id(_torch.own_buffers(it)) for it in norms})
    # DDP gives every rank the buffers of rank 0.
    if real[0] == 0 or not state.buffers:
        return
    own = [holder.get(name) for holder, name in state.buffers]
    parcels = link.team.exchange(JobCall.FILLER, _parcels.pack(own) if link.rank == real[0] else b"")
    if link.rank != real[0]:
        lent = _parcels.unpack(parcels[real[0]], state.device)
        for (holder, name), buffer, values in zip(state.buffers, own, lent, strict=True):
            if buffer is None or values is None:
                holder[name] = values
            else:
                put_back(buffer, values)


def holders_of_trained_buffers(state: State) -> set[int]:
    """The ids of their dicts."""
    optimized = {id(it) for parameters in state.optimized for it in parameters}
    trained = (inner for module in state.modules for inner in _trained_modules(module, optimized))
    return {id(_torch.own_buffers(module)) for module in trained}


def _trained_modules(module: torch.nn.Module, optimized: set[int]) -> Iterator[torch.nn.Module]:
    """Not an averaged copy, whose buffers count updates and must stay the same on all ranks."""
    parameters = list(map(id, module.parameters()))
    if isinstance(module, DDP):
        yield from module.modules()
    elif not parameters or not optimized.isdisjoint(parameters):
        yield module
        for child in module.children():
            yield from _trained_modules(child, optimized)
