"""`instep.Sampler`: deals each sample to one rank, once in an epoch."""

import operator
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
import torch.distributed as dist

# For each earlier deal of this epoch, how many samples each of its ranks took.
Deals = list[list[int]]

_CHUNK = 4096


class Sampler(torch.utils.data.Sampler[int]):
    """Like `DistributedSampler`, but it repeats no sample to even the ranks out, and drops none.

    Ranks may therefore differ by one batch, which `Job.batches` allows. An epoch's state can be loaded with
    another number of ranks, among which the rest of the epoch is then dealt.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"instep.Sampler needs a dataset with a len, which {type(dataset).__name__} lacks"
            )
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = operator.index(seed)
        self.epoch = 0
        self._seat: tuple[int, int] | None = None
        self._loaded: Deals = []  # for the next iteration
        self._earlier: Deals = []  # of the latest
        self._taken = 0
        self._rank_and_ranks()

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has its own order. `Job.epochs` calls this."""
        if operator.index(epoch) != self.epoch:
            self._start_at(epoch, [])

    def __len__(self) -> int:
        rank, ranks = self._rank_and_ranks()
        return len(range(rank, len(self.dataset) - sum(map(sum, self._loaded)), ranks))

    def __iter__(self) -> Iterator[int]:
        self._earlier, self._loaded, self._taken = self._loaded, [], 0
        rank, ranks = self._rank_and_ranks()
        for index in indices_in(self._rest(self._earlier)[rank::ranks]):
            self._taken += 1
            yield index

    def state_dict(self) -> dict[str, Any]:
        """A loader with workers takes indices ahead of training, so ask `instep.DataLoader` for its state."""
        return self._state(self._earlier, self._taken)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Takes the states of all ranks, or one that stands for ranks which had all taken as many samples."""
        states = [state] if isinstance(state, Mapping) else sorted(state, key=operator.itemgetter("rank"))
        first = states[0]
        self._require_fit(first)
        if isinstance(state, Mapping):
            states *= first["ranks"]
        elif [(it["rank"], it["epoch"]) for it in states] != [
            (n, first["epoch"]) for n in range(first["ranks"])
        ]:
            raise ValueError(f"the list needs one state of one epoch from each of {first['ranks']} ranks")
        left = len(self.dataset) - sum(map(sum, first["earlier"]))
        taken = [min(it["taken"], len(range(rank, left, len(states)))) for rank, it in enumerate(states)]
        self._start_at(first["epoch"], [*first["earlier"], taken])

    def _opening(self) -> dict[str, Any]:
        """The state with which the next iteration will begin."""
        return self._state(self._loaded, 0)

    def _state(self, earlier: Deals, taken: int) -> dict[str, Any]:
        rank, ranks = self._rank_and_ranks()
        place = {"epoch": self.epoch, "earlier": list(earlier), "rank": rank, "ranks": ranks, "taken": taken}
        return self._settings() | place

    def _settings(self) -> dict[str, Any]:
        return {"length": len(self.dataset), "shuffle": bool(self.shuffle), "seed": self.seed}

    def _require_fit(self, state: Mapping[str, Any]) -> None:
        for name, own in self._settings().items():
            if state.get(name) != own:
                raise ValueError(f"this Sampler's {name} is {own}, but {state.get(name)} in the state")

    def _start_at(self, epoch: int, earlier: Deals) -> None:
        self.epoch, self._taken = operator.index(epoch), 0
        self._loaded = self._earlier = earlier

    def _rank_and_ranks(self) -> tuple[int, int]:
        """Those of the first group that it meets, since inside `Job.evaluate` every rank is alone."""
        if self._seat is None and dist.is_initialized():
            self._seat = dist.get_rank(), dist.get_world_size()
        return self._seat or (0, 1)

    def _rest(self, earlier: Deals) -> torch.Tensor:
        rest = order_of(len(self.dataset), self.shuffle, self.seed + self.epoch)
        with torch.device("cpu"):
            for taken in earlier:
                is_left = torch.ones(len(rest), dtype=torch.bool)
                for rank, count in enumerate(taken):
                    is_left[rank :: len(taken)][:count] = False
                rest = rest[is_left]
        return rest


def order_of(length: int, shuffle: bool, seed: int) -> torch.Tensor:
    """As `DistributedSampler` has it."""
    if not shuffle:
        return torch.arange(length, device="cpu")
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu")


def indices_in(order: torch.Tensor) -> Iterator[int]:
    return (index for chunk in order.split(_CHUNK) for index in chunk.tolist())
