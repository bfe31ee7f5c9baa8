"""Every use of torch's private Python names by the loader."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

__all__ = ["ExceptionWrapper", "numpy_random"]

try:
    # NumPy would import it at first use, which is anew in each worker.
    import numpy.random as numpy_random
except ImportError:
    numpy_random = None  # type: ignore[assignment]

stock_stack: Callable[..., Any] = collate.collate_tensor_fn
pinned: Callable[[Any], Any] = pin_memory.pin_memory


def rank_and_ranks() -> tuple[int, int]:
    ranks, rank = dataloader._get_distributed_settings()
    return rank, ranks


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def reported_length(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset answered when the loader was asked for its `len`."""
    return loader._IterableDataset_len_called


def stack_tensors_with(stack: Callable[..., Any]) -> None:
    """Also in a `collate_fn` that calls `default_collate`. The program's own choice stays."""
    if collate.default_collate_fn_map[torch.Tensor] is stock_stack:
        collate.default_collate_fn_map[torch.Tensor] = stack


def is_usual(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype and shape say all about it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
    )


def untyped(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype | None]:
    return (
        (storage, None)
        if type(storage) is torch.UntypedStorage
        else (storage._untyped_storage, storage.dtype)
    )


def typed(storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Any:
    """As torch's own pickles give it."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype or torch.uint8, _internal=True)


def become_worker(number: int, workers: int, base_seed: int, dataset: Any, *, forked: bool) -> None:
    """With the seeds that torch's worker would have."""
    torch.set_num_threads(1)
    seed = base_seed + number
    random.seed(seed)
    # Seeding the devices takes milliseconds, and a forked worker cannot use them.
    (torch.default_generator if forked else torch).manual_seed(seed)
    if numpy_random is not None:
        numpy_random.seed(worker._generate_state(base_seed, number))
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


def draw_pipe_seed(dataset: object, generator: torch.Generator | None) -> int | None:
    """All ranks shuffle a DataPipe alike."""
    if not isinstance(dataset, IterDataPipe):
        return None
    group = dist.new_group(backend="gloo") if rank_and_ranks()[1] > 1 else None
    seed: int = dataloader._share_dist_seed(generator, group)
    if group is not None:
        dist.destroy_process_group(group)
    return seed


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: object, shard: int, shards: int) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, shards, shard)
