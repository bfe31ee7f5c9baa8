"""Shows the open step the updates and the DDP forward passes in it, whichever objects make them."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._core import Refused
from instep.job import _torch

if TYPE_CHECKING:
    from instep.job._step import Step, Turn


class _Here(threading.local):
    step: "Step | None" = None
    alone = False  # in job.once or job.evaluate


here = _Here()
# The batches that are out, one for each Job in a loop.
turns: list["Turn"] = []

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def install() -> None:
    _torch.show_tensor_layout()
    register_optimizer_step_pre_hook(_untraced(_before_optimizer))
    register_optimizer_step_post_hook(_untraced(_after_optimizer))
    scaler = torch.amp.GradScaler
    scaler.step = _step_hooked(scaler.step)  # type: ignore[method-assign]
    scaler.update = _update_hooked(scaler.update)  # type: ignore[method-assign]
    setattr(DDP, _torch.BEFORE_FORWARD, _forward_hooked(getattr(DDP, _torch.BEFORE_FORWARD)))


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    untraced: Callable[..., Any] = torch.compiler.disable(function)
    return untraced


def _refuse_update_between_steps(optimizer: object) -> None:
    if any(id(optimizer) in turn.job.state.optimizer_numbers for turn in turns):
        raise Refused("an optimizer of this Job's state updates outside `with job.step():`; move it inside")


def _before_optimizer(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if (step := here.step) is None:
        _refuse_update_between_steps(optimizer)
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        step._begin_update(optimizer)
        return None
    closure = step._begin_update_with(optimizer, closure)
    if "closure" in kwargs:
        return args, kwargs | {"closure": closure}
    return (args[0], closure, *args[2:]), kwargs


def _after_optimizer(*_: object) -> None:
    if step := here.step:
        step._end_update()


def _step_hooked(stock: Callable[..., Any]) -> Callable[..., Any]:
    # On an infinite gradient the scaler never calls the optimizer, so its hooks would not do.
    @_untraced
    @functools.wraps(stock)
    def hooked(scaler: Any, optimizer: object, *args: Any, **kwargs: Any) -> Any:
        if (step := here.step) is None:
            _refuse_update_between_steps(optimizer)
        if step is None or not scaler.is_enabled():
            return stock(scaler, optimizer, *args, **kwargs)
        step._begin_update(optimizer, scaler)
        result = stock(scaler, optimizer, *args, **kwargs)
        step._end_update()
        return result

    return hooked


def _update_hooked(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def hooked(scaler: Any, *args: Any, **kwargs: Any) -> None:
        # After the block of a lost step, it would complain that no step came before it.
        if not any(turn.lost and scaler in turn.job.state.scalers for turn in turns):
            stock(scaler, *args, **kwargs)

    return hooked


def _forward_hooked(stock: Callable[..., Any]) -> Callable[..., Any]:
    @_untraced
    @functools.wraps(stock)
    def hooked(ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
        if step := here.step:
            step._before_forward(ddp)
        return stock(ddp, *args, **kwargs)

    return hooked
