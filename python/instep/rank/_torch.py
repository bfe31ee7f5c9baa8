"""Every use of torch's private Python names, and the differences between its versions."""

import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

# Both init_process_group and new_group build their backends here.
GROUP_HELPER = "_new_process_group_helper"
ABORT = "_abort_process_group"
DDP_SETUP = "_ddp_init_helper"
# Under `no_sync` the first is False, and after a forward pass there so is the second.
SYNC_FLAGS = ("require_backward_grad_sync", "require_forward_param_sync")
# async_save communicates from their thread pools.
ASYNC_SAVERS = [f"torch.distributed.checkpoint._async_{kind}_executor" for kind in ("thread", "process")]

# Each gives all ranks the same gradients.
_AVERAGING_HOOKS = re.compile(r"torch\..*\.(allreduce|(fp|bf)16_compress|(batched_)?powerSGD)_hook")


def live_groups(c10d: ModuleType) -> dict[Any, str]:
    return dict(c10d._world.pg_names)


def handle_of(group: Any) -> int:
    return int(group._id())


def name_and_members(c10d: ModuleType, group: Any) -> tuple[str, list[int]]:
    return group.group_name, list(c10d._world.pg_group_ranks[group])


def default_timeout(c10d: ModuleType, backend: Any) -> timedelta:
    timeout: timedelta = c10d._get_default_timeout(c10d.Backend(backend or "undefined"))
    return timeout


def default_backend(c10d: ModuleType, backend: Any, device: Any) -> Any:
    """What init_process_group takes when it is given only a device."""
    if backend is not None or device is None:
        return backend
    return c10d.Backend.default_device_backend_map.get(getattr(device, "type", "cuda"))


def backend_names(c10d: ModuleType, backend: Any) -> set[str]:
    """Such as {"gloo", "nccl"} for "cpu:gloo,cuda:nccl"."""
    config = c10d.BackendConfig(c10d.Backend(backend or "undefined"))
    return {str(name) for name in config.get_device_backend_map().values()}


def wraps_backends(c10d: ModuleType) -> bool:
    return bool(c10d.get_debug_level() == c10d.DebugLevel.DETAIL)


def is_rocm() -> bool:
    """There the guard cannot read a device's events without risk to a graph that is being captured."""
    return sys.modules["torch"].version.hip is not None


def default_store(c10d: ModuleType) -> Any:
    return c10d._get_default_store()


def replace_timeout_of_options(options: Any, old: timedelta, new: timedelta) -> None:
    """torch overwrites it in any case, and warns if that changes it."""
    if getattr(options, "_timeout", None) == old:
        options._timeout = new


def on_coalesced_work(c10d: ModuleType, notify: Callable[[Any], None]) -> None:
    """Calls `notify` with the Work of each asynchronous coalesced block, such as batch_isend_irecv's."""
    stock = c10d._CoalescingManager.append

    def append(manager: Any, work: Any = None) -> None:
        if isinstance(work, c10d.Work):
            notify(work)
        stock(manager, work)

    c10d._CoalescingManager.append = append


def gloo_backend(c10d: ModuleType, group: Any) -> Any | None:
    """Not if a debugging wrapper stands before it, since the user then wants that wrapper's checks."""
    import torch

    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    return backend if type(backend) is getattr(c10d, "ProcessGroupGloo", None) else None


def group_around(c10d: ModuleType, gloo: Any) -> Any:
    """A group that c10d does not list."""
    group = c10d.ProcessGroup(sys.modules["torch.distributed"].HashStore(), gloo.rank(), gloo.size())
    group._register_backend(sys.modules["torch"].device("cpu"), c10d.ProcessGroup.BackendType.GLOO, gloo)
    return group


def set_timeout(gloo: Any, timeout: timedelta) -> None:
    setter: Callable[[timedelta], None] = getattr(gloo, "set_timeout", None) or gloo._set_default_timeout
    setter(timeout)


def meeting_place(arguments: dict[str, Any]) -> tuple[str, int, int]:
    """From init_process_group's arguments: a name that only this world has, the rank and the size."""
    rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
    if (store := arguments.get("store")) is not None:
        # The first rank to come names the place. It does not wait for the others.
        return store.compare_set("instep/place", "", os.urandom(8).hex()).decode(), rank, size
    url = urlparse(arguments.get("init_method") or "env://")
    defaults = {name: values[0] for name, values in parse_qs(url.query).items()}
    place = f"{url.scheme}://{url.netloc}{url.path}"
    if url.scheme == "env":
        place = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        defaults = {
            "rank": os.environ.get("RANK", ""),
            "world_size": os.environ.get("WORLD_SIZE", ""),
        } | defaults
    rank = rank if rank != -1 else defaults["rank"]
    size = size if size != -1 else defaults["world_size"]
    return place.replace("//localhost:", "//127.0.0.1:"), int(rank), int(size)


def loader_waits(loaders: ModuleType) -> list[tuple[type, str]]:
    """The methods in which a DataLoader starts its workers, and waits for a batch."""
    return [(loaders.DataLoader, "_get_iterator"), (loaders._BaseDataLoaderIter, "__next__")]


def reduced_parameter_names(ddp: Any) -> list[str]:
    """The names of a DDP model's parameters, in its reducer's order."""
    if not hasattr(ddp, "parameters_to_ignore"):
        return []
    named = ddp.module.named_parameters()
    return [name for name, it in named if it.requires_grad and name not in ddp.parameters_to_ignore]


def keeps_replicas_equal(ddp: Any) -> bool:
    """False where they may differ on purpose, or where an update may still be under way."""
    hooks = (f"{hook.__module__}.{getattr(hook, '__qualname__', '')}" for hook, _ in ddp._comm_hooks)
    return all(map(_AVERAGING_HOOKS.fullmatch, hooks)) and not (
        ddp._join_config.enable
        or ddp._delay_all_reduce_params
        or ddp._use_python_reducer
        or ddp.mixed_precision is not None
    )


def dynamo_probe(torch: ModuleType) -> Callable[[], object]:
    """Its result is true where torch.compile would trace the next function that is called."""
    probe: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback
    return probe
