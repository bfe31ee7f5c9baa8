"""The shared memory behind a group, as the kernel reports it."""

import contextlib
import gc
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..operations import all_gather_flat, all_reduce, broadcast, send_around_a_ring
from ..registry import case
from ..trial import Trial
from ..world import wait_until
from .groups import subgroup

KIB, MIB = 2**10, 2**20
NAME = "memfd:instep-group"


class Mapping(NamedTuple):
    inode: int
    size: int
    resident: int


def segments(besides=()) -> list[Mapping]:
    pattern = rf" (\d+) +/{NAME}.*\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    mappings = [Mapping(int(inode), int(size) * KIB, int(resident) * KIB) for inode, size, resident in found]
    return [mapping for mapping in mappings if mapping.inode not in {old.inode for old in besides}]


def use(world, group, count: int) -> None:
    for operation in (all_reduce, broadcast, all_gather_flat, send_around_a_ring):
        Trial(world, operation, shape=(count,), group=group).run()


@case(min_ranks=2, only="auto")
def test_group_maps_at_most_16_mib_a_rank_even_for_larger_tensors(world):
    before = segments()
    with subgroup(world.ranks) as group:
        tensor = torch.ones(5 * MIB)
        dist.all_reduce(tensor, group=group)
        world.expect(tensor.min() == tensor.max() == world.size, "wrong sum")
        use(world, group, 100_000)
        mapped = sum(mapping.size for mapping in segments(besides=before))
    world.expect(0 < mapped <= 16 * MIB * world.size, f"{mapped} bytes of {NAME} are mapped")


@case(min_ranks=2, only="auto")
def test_small_calls_touch_little_shared_memory(world):
    before = segments()
    with subgroup(world.ranks) as group:
        for _ in range(10):
            use(world, group, 4)
        resident = sum(mapping.resident for mapping in segments(besides=before))
    world.expect(0 < resident <= 256 * KIB * world.size, f"{resident} bytes of {NAME} are resident")


@case(min_ranks=2, only="auto")
def test_destroyed_group_gives_its_memory_back(world):
    before = segments()
    with subgroup(world.ranks) as group:
        world.expect_group_works(group)
        world.expect(segments(besides=before), f"the group has no {NAME}")
    del group
    gc.collect()
    wait_until(lambda: not segments(besides=before), "the group's memory to be unmapped")


@case(min_ranks=2, only="auto")
def test_nothing_lives_in_dev_shm(world):
    use(world, None, 100_000)
    held = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.append(os.readlink(descriptor))
    world.expect_equal([line for line in held if "/dev/shm/" in line], [])


@case(min_ranks=2, only="gloo")
def test_gloo_maps_no_group_memory(world):
    use(world, None, 100_000)
    world.expect(NAME not in Path("/proc/self/maps").read_text(), f"{NAME} is mapped")
