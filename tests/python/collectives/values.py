"""Seeded tensors, the same on every rank, so that each can rebuild what its peers put in."""

import functools
import math

import torch

INTEGERS = [getattr(torch, f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("u", "")]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
COMPLEXES = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *FLOAT8S, *COMPLEXES]

# Values repeat with this period, which makes megabytes cheap. It is prime, so a chunk that lands
# in another chunk's place still shows.
PERIOD = 8191


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in logical order, with one row for each element."""
    rows = torch.empty(tensor.numel(), tensor.element_size(), dtype=torch.uint8)
    rows.view(-1).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return rows


@functools.cache
def _pool(dtype: torch.dtype, op: str | None) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.bool:
        return bytes_of(torch.rand(PERIOD, generator=generator) < 0.5)
    if dtype in INTEGERS and op in ("AVG", "PREMUL_SUM"):
        # No promise covers overflow here.
        low = -8 if dtype.is_signed else 0
        return bytes_of(torch.randint(low, 9, (PERIOD,), generator=generator).to(dtype))
    if op is None or dtype in INTEGERS:
        return torch.randint(256, (PERIOD, dtype.itemsize), generator=generator, dtype=torch.uint8)
    # Full mantissas expose the order of a sum; these sizes keep a product of five within float8.
    count = PERIOD * (2 if dtype.is_complex else 1)
    sizes = torch.rand(count, generator=generator, dtype=torch.float64) * 2 + 0.25
    signs = torch.randint(2, (count,), generator=generator) * 2 - 1
    real = dtype.to_real() if dtype.is_complex else dtype
    return bytes_of((sizes * signs).to(real)).view(PERIOD, -1)


def seeded(key: tuple[int, ...], shape, dtype=torch.float32, op: str | None = "SUM") -> torch.Tensor:
    """Values that suit the reduce op, or any bit patterns where that is None."""
    count = math.prod(shape)
    start = hash(key) % PERIOD
    pool = _pool(dtype, op)
    whole, rest = divmod(max(start + count - PERIOD, 0), PERIOD)
    rows = torch.cat([pool[start : start + count], *[pool] * whole, pool[:rest]])
    return rows.view(-1).view(dtype).view(shape)
