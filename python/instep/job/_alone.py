"""`job.once` and `job.evaluate`: a function that runs as a group of one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall, Refused, set_alone
from instep.job import _checks, _failures, _hooks, _parcels, _random, _torch
from instep.job._progress import Progress
from instep.job._state import State


def run_alone(job: Progress, call: JobCall, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
    """Returns the result of each rank that ran the function."""
    name = "job.once" if call == JobCall.ONCE else "job.evaluate"
    if not callable(function):
        raise TypeError(f"{name} takes a function and its arguments, not {type(function).__name__}")
    if _hooks.here.alone:
        return [function(*args)]
    job.make_ready(name)
    with torch.inference_mode(False):
        for ddp in job.state.ddps:
            _torch.reorder_buckets(ddp)
            if call == JobCall.EVALUATE:
                _torch.share_buffers(ddp)
    if call == JobCall.ONCE and job.link.rank != 0:
        return _results(job, name, job.link.team.exchange(call, b""), None)
    try:
        with _put_back(job.state, args), _group_of_one(), _noting_weights(job), _no_shards(job, name):
            result = function(*args)
        parcel = _pack_result(result, name) if job.link.size > 1 else b"-"
    except (Exception, SystemExit) as error:
        with contextlib.suppress(dist.DistError):
            job.link.team.exchange(call, _pack_error(error))
        raise
    return _results(job, name, job.link.team.exchange(call, parcel), result)


def _pack_result(result: object, name: str) -> bytes:
    try:
        return _parcels.pack((result, None))
    except Exception as error:
        raise TypeError(f"the result of the function in {name} cannot be pickled: {error}") from error


def _pack_error(error: BaseException) -> bytes:
    try:
        parcel = _parcels.pack((None, error))
        _parcels.unpack(parcel, torch.device("cpu"))
    except Exception:
        parcel = _parcels.pack((None, RuntimeError(_failures.summary_of(error))))
    return parcel


def _results(job: Progress, name: str, parcels: list[bytes], own: object) -> list[Any]:
    results = []
    for rank, parcel in enumerate(parcels):
        if parcel:
            result, error = (
                (own, None) if rank == job.link.rank else _parcels.unpack(parcel, job.state.device)
            )
            if error is not None:
                error.add_note(f"{ECHO_PREFIX}raised on rank {rank}, in {name}")
                raise error
            results.append(result)
    return results


@contextlib.contextmanager
def _put_back(state: State, args: tuple[Any, ...]) -> Iterator[None]:
    roots = state.modules + [argument for argument in args if isinstance(argument, torch.nn.Module)]
    modes = {module: module.training for root in roots for module in root.modules()}
    flags = {
        module: (module.require_forward_param_sync, module.require_backward_grad_sync)
        for module in modes
        if isinstance(module, torch.nn.parallel.DistributedDataParallel)
    }
    random = _random.capture(state.device)
    try:
        for ddp in flags:
            ddp.require_forward_param_sync = ddp.require_backward_grad_sync = False
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        _random.restore(random, state.device)
        for ddp, saved in flags.items():
            ddp.require_forward_param_sync, ddp.require_backward_grad_sync = saved
        # Parents come first, and their `train` may do more than set the flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def _noting_weights(job: Progress) -> Iterator[None]:
    """The function may swap other weights in for a while, which a donor must not give."""
    job.sample_before_once = _checks.sample_of(job.state) if job.custody else None
    try:
        job.require_no_hand_over()
        yield
    finally:
        job.sample_before_once = None


@contextlib.contextmanager
def _no_shards(job: Progress, name: str) -> Iterator[None]:
    """A sharded module would gather only this rank's part, and compute with whatever lies beside it."""

    def refuse(*_: object) -> None:
        raise Refused(f"a sharded model needs all ranks, so it cannot run in {name}. Call it on every rank")

    with contextlib.ExitStack() as hooks:
        for module in job.state.submodules if job.state.sharded_by and job.link.size > 1 else ():
            if any(map(_torch.is_sharded, (module, *module.parameters(recurse=False)))):
                hooks.enter_context(module.register_forward_pre_hook(refuse, prepend=True))
        yield


@contextlib.contextmanager
def _group_of_one() -> Iterator[None]:
    """For this thread, every group has size 1, and the guard answers its calls at once."""
    group = dist.ProcessGroup
    stock = {name: vars(group)[name] for name in ("size", "rank")}
    for name, answer in (("size", 1), ("rank", 0)):
        setattr(group, name, _answering(getattr(group, name), answer))
    _hooks.here.alone = True
    set_alone(True)
    try:
        yield
    finally:
        set_alone(False)
        _hooks.here.alone = False
        for name, method in stock.items():
            setattr(group, name, method)


def _answering(stock: Callable[[Any], int], answer: int) -> Callable[[Any], int]:
    return lambda group: answer if _hooks.here.alone else stock(group)
