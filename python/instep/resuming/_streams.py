"""Gives each rank of another world its random state."""

import hashlib
import random
import sys
from typing import TYPE_CHECKING

import torch

from instep._core import JobCall
from instep.job import _random
from instep.job._random import RandomState

if TYPE_CHECKING:
    from instep.job._progress import Progress

_DIGEST_BYTES = 8


def seeded_alike(job: "Progress") -> list[list[int]]:
    """For each generator and rank, the lowest rank that has it in the same state now. All ranks call it."""
    # One that is not in use yet will be seeded for its rank.
    own = (it or b"%d" % job.link.rank for it in _random.capture(job.state.device))
    ranks = job.link.team.exchange(JobCall.LOOP, b"".join(map(_digest_of, own)))
    starts = range(0, len(ranks[0]), _DIGEST_BYTES)
    return [_first_alike([it[start : start + _DIGEST_BYTES] for it in ranks]) for start in starts]


def stream_for(
    rank: int, old: list[RandomState], alike: list[list[int]], device: torch.device
) -> RandomState:
    """Ranks that the script seeds alike share a stream, and no others do."""
    parts = []
    for kind, leaders in enumerate(alike):
        states = [it[kind] for it in old]
        had, groups = _first_alike(states), len(set(leaders))
        if any(had) and groups == 1:
            leaders = list(range(len(leaders)))  # they had drawn differently since
        elif len(old) > 1 and not any(had) and groups == len(leaders):
            leaders = [0] * len(leaders)  # they had been seeded alike since
        leader = leaders[rank]
        if leader < len(old) and all(had[it] != had[leader] for it in set(leaders[:leader])):
            parts.append(states[leader])
        else:
            seed = int.from_bytes(_digest_of(b"%d %d %b" % (kind, leader, b"".join(old[0])))) >> 1
            parts.append(states[0] and _seeded(seed, device)[kind])
    return RandomState(*parts)


def _digest_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _first_alike(values: list[bytes]) -> list[int]:
    first: dict[bytes, int] = {}
    return [first.setdefault(value, index) for index, value in enumerate(values)]


def _seeded(seed: int, device: torch.device) -> RandomState:
    numpy = sys.modules.get("numpy")
    numpy_random = numpy and numpy.random  # imported before the state is noted
    with _random.put_back(device):
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if numpy_random:
            numpy_random.seed(divmod(seed, 2**32))
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        return _random.capture(device)
