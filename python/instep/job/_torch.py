"""Every use of torch's private Python names by `Job`, and the differences between its versions."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

from instep import _core

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
copy_all = torch._foreach_copy_
# Autograd numbers its nodes in the order in which a thread makes them.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
BEFORE_FORWARD = "_pre_forward"
SCALER_TENSORS = ("_scale", "_growth_tracker")

Gradients = tuple[torch.Tensor | None, ...]


def show_tensor_layout() -> None:
    sample = torch.default_generator.get_state()
    _core.learn_tensor_layout(torch._C.TensorBase, sample, sample._cdata)


def part_of_store(prefix: str) -> Any:
    return c10d.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def note_update(optimizer: Any) -> None:
    """A scheduler warns if it steps before its optimizer has."""
    optimizer._opt_called = True


def has_workers(loader: Any) -> bool:
    return loader._iterator is not None


def drop_workers(loader: Any) -> None:
    """Those that persist end with their iterator."""
    loader._iterator = None


def forget_stages(scaler: Any) -> None:
    """A scaler that has unscaled remembers it, also through `load_state_dict`."""
    scaler._per_optimizer_states.clear()


def is_sharded(entry: object) -> bool:
    """By name, since importing these classes takes a second."""
    names = {"DTensor", "FSDPModule", "FullyShardedDataParallel", "ZeroRedundancyOptimizer", "ShardedTensor"}
    return any(kind.__name__ in names for kind in type(entry).__mro__)


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return bool(zero_redundancy_optimizer._overlap_with_ddp)


@contextlib.contextmanager
def before_accumulation(
    parameter: torch.Tensor, hook: Callable[[Gradients], Gradients | None]
) -> Iterator[None]:
    """Unlike a tensor's hook, it leaves `torch.autograd.grad` alone. A frozen parameter may thaw later."""
    frozen = not parameter.requires_grad
    with torch.inference_mode(False):
        parameter.requires_grad_(True)
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        parameter.requires_grad_(not frozen)
    with node.register_prehook(hook):
        yield


def cut_from_graph(tensor: torch.Tensor, first_node: int) -> None:
    """Keeps the values. It leaves a tensor alone whose graph is older than `first_node`."""
    with contextlib.suppress(RuntimeError):
        if tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= first_node:
            if tensor._is_view():
                torch._C._swap_tensor_impl(tensor, tensor.detach())
            else:
                tensor.detach_()


def unsupported_option(ddp: DDP) -> str:
    """These update or reduce where a step cannot follow."""
    if getattr(ddp, "_use_python_reducer", False):
        return 'optimize_ddp="python_reducer"'
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    if ddp.mixed_precision is not None:
        return "mixed_precision (use torch.autocast)"
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters()):
        return "an optimizer that runs in backward"
    return ""


def has_stateful_hook(ddp: DDP) -> bool:
    return any(not isinstance(state, dist.ProcessGroup | None) for _, state in ddp._comm_hooks)


def ignored_by(ddp: DDP) -> set[int]:
    names = ddp.parameters_to_ignore
    return {id(parameter) for name, parameter in ddp.module.named_parameters() if name in names}


def reorder_buckets(ddp: DDP) -> None:
    """DDP would do this in its next forward pass, which not every rank may reach."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def require_finished_backward(ddp: DDP) -> None:
    ddp._check_reducer_finalized()


def share_buffers(ddp: DDP) -> None:
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()


def graph_to_learn(ddp: DDP) -> list[tuple[torch.Tensor, bool]]:
    """Before a static graph's first step: each parameter, and whether it is trained. Otherwise nothing."""
    learning = ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
    return [(parameter, parameter.requires_grad) for parameter in ddp.parameters()] if learning else []


def reset_reducer(ddp: DDP, graph: list[tuple[torch.Tensor, bool]]) -> None:
    """`graph` is what `graph_to_learn` gave before the lost step."""
    if not graph:
        ddp._update_process_group(ddp.process_group)
        return
    # Such a reducer has counted the hooks of half a pass, and has no way to forget that.
    builtin_hook = "" if ddp._comm_hooks else ddp._get_ddp_logging_data().get("comm_hook", "")
    for parameter, trained in graph:
        parameter.requires_grad_(trained)
    ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), True)
    ddp.reducer._set_static_graph()
    ddp.logger._set_static_graph()  # type: ignore[union-attr]
    ddp._static_graph_delay_allreduce_enqueued = False
    for hook, state in ddp._comm_hooks:
        c10d._register_comm_hook(ddp.reducer, state, hook)
    if builtin_hook:
        ddp._register_builtin_comm_hook(getattr(c10d.BuiltinCommHookType, builtin_hook.rpartition(".")[2]))


class _NoZeros(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.empty(0) if func is torch.ops.aten.zeros_like.default else func(*args, **(kwargs or {}))


def layout_of(ddp: DDP) -> int:
    """A digest of which gradient lies where."""
    if any(isinstance(it, torch.nn.Embedding | torch.nn.EmbeddingBag) and it.sparse for it in ddp.modules()):
        # Such buckets cannot be read. Layouts are still equal if all ranks have taken rank 0's, or none has.
        return int(ddp._has_rebuilt_buckets)
    numbers = {id(parameter): number for number, parameter in enumerate(ddp.parameters())}
    # The only way to see the buckets would otherwise make a second copy of the gradients.
    with _NoZeros():  # type: ignore[no-untyped-call]
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return hash(tuple(tuple(numbers.get(id(it), -1) for it in bucket.parameters()) for bucket in buckets))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()
