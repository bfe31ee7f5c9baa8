"""One call of one operation, with seeded inputs, checked against the reference."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import reference
from .layouts import Placed
from .values import seeded
from .world import World


def reduce_op(name: str, dtype: torch.dtype):
    if name == "PREMUL_SUM":
        return dist._make_nccl_premul_sum(reference.factor_for(dtype))
    return getattr(dist.ReduceOp, name)


def blocking(start: Callable[[bool], object]) -> None:
    start(False)


def start_then_wait(start: Callable[[bool], object]) -> None:
    start(True).wait()


@dataclass
class Trial:
    """Ranks are those of `group`. Each rank's tensors take `layouts` in turn, from its own start."""

    world: World
    operation: Callable[["Trial"], None]
    seed: int = 0
    shape: tuple[int, ...] = (3, 5)
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    layouts: Sequence[str] = ("contiguous",)
    requires_grad: bool = False
    group: dist.ProcessGroup | None = None
    manner: Callable = blocking

    def run(self) -> None:
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.ranks = range(self.size)
        self.root = self.seed % self.size
        self._placed, self._inputs = [], []
        try:
            self.operation(self)
        except Exception as error:
            error.add_note(f"in {self}")
            raise
        for tensor, values in self._inputs:
            self.world.expect_equal(tensor, values, f"{self}: input after the call")
        for placed in self._placed:
            self.world.expect(placed.surroundings_intact(), f"{self}: wrote outside a tensor")

    def __str__(self) -> str:
        return (
            f"{self.operation.__name__}(seed={self.seed}, shape={self.shape}, {self.dtype}, {self.op}, "
            f"{'/'.join(self.layouts)}, {self.manner.__name__})"
        )

    def bits(self, rank: int, part=0, shape=None) -> torch.Tensor:
        """What `rank` gives to an operation that only moves data."""
        return seeded((self.seed, rank, part), self.shape if shape is None else shape, self.dtype, None)

    def numbers(self, rank: int, part=0, shape=None) -> torch.Tensor:
        """What `rank` gives to a reduction."""
        return seeded((self.seed, rank, part), self.shape if shape is None else shape, self.dtype, self.op)

    def uneven_shape(self, *key: int) -> tuple[int, ...]:
        """The shape with another first dimension, which is often zero."""
        rows, *rest = self.shape or (1,)
        choices = [0, min(rows, 1), rows // 2, rows, rows]
        return (random.Random(hash((self.seed, *key))).choice(choices), *rest)

    def output(self, shape=None) -> torch.Tensor:
        layout = self.layouts[(self.seed + self.rank + len(self._placed)) % len(self.layouts)]
        self._placed.append(Placed(self.shape if shape is None else shape, self.dtype, layout))
        return self._placed[-1].tensor

    def in_place(self, values: torch.Tensor) -> torch.Tensor:
        return self.output(values.shape).copy_(values).requires_grad_(self.requires_grad)

    def input(self, values: torch.Tensor) -> torch.Tensor:
        """A tensor that the call must leave unchanged."""
        self._inputs.append((self.in_place(values), values))
        return self._inputs[-1][0]

    def call(self, function: Callable, *args, **options) -> None:
        self.manner(lambda async_op: function(*args, **options, group=self.group, async_op=async_op))

    def call_reduction(self, function: Callable, *args, **options) -> None:
        self.call(function, *args, **options, op=reduce_op(self.op, self.dtype))

    def expect(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.world.expect_equal(actual, expected, str(self))

    def expect_reduced(self, actual: torch.Tensor, part=0) -> None:
        inputs = [self.numbers(rank, part, actual.shape) for rank in self.ranks]
        if actual.is_complex():
            actual, *inputs = map(torch.view_as_real, [actual, *inputs])
        expected = reference.fold(inputs, self.op)
        if self.world.transport != "auto" and reference.depends_on_order(actual.dtype, self.op):
            self.world.expect_close(actual, expected, str(self), reference.rounding_bound(inputs, self.op))
        else:
            self.expect(actual, expected)
