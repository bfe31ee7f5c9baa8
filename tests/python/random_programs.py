"""Runs seeded random correct programs as real ranks, several programs at once. Arguments: FIRST_SEED COUNT.

A program is one list of calls, of which each rank makes its own in that order. So it cannot deadlock,
however late each rank waits for its asynchronous calls.
"""

import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

AT_ONCE = 4  # more ranks than cores, so that ranks and the supervisor are held up at any point


def start_call(kind, members, group, rank, value, count, tag):
    """Returns the call's Work, its result, and the value that the result must have."""
    tensor = torch.full((count,), float(value + rank))
    first, second = members[:2]
    if kind == "all_reduce":
        return dist.all_reduce(tensor, group=group, async_op=True), tensor, sum(value + m for m in members)
    if kind == "broadcast":
        return dist.broadcast(tensor, second, group=group, async_op=True), tensor, value + second
    if kind == "barrier":
        return dist.barrier(group, async_op=True), tensor, value + rank
    if rank == first:
        return dist.isend(tensor, second, group, tag), tensor, value + rank
    return dist.irecv(tensor, first if kind == "message" else None, group, tag), tensor, value + first


def run_rank(rank, seed, size, folder):
    dist.init_process_group("gloo", f"file://{folder}/{seed}", rank=rank, world_size=size)
    shared, own = random.Random(seed), random.Random(seed * 10 + rank + 1)
    groups = [(list(range(size)), None)]
    for _ in range(shared.randrange(3)):
        members = sorted(shared.sample(range(size), shared.randint(2, size)))
        groups.append((members, dist.new_group(members)))
    pending = []

    def finish(keep):
        own.shuffle(pending)
        while len(pending) > keep:
            work, result, expected = pending.pop()
            work.wait()
            assert result.eq(expected).all(), f"seed {seed}"

    for number in range(30):
        members, group = shared.choice(groups)
        kind = shared.choice(["all_reduce", "broadcast", "barrier", "message", "message from any"])
        members = shared.sample(members, 2 if kind.startswith("message") else len(members))
        count = shared.choice([0, 1, 1000, 100_000])
        if rank in members:
            time.sleep(own.choices([0, 0.01, 0.45], [90, 8, 2])[0])
            pending.append(start_call(kind, members, group, rank, number, count, tag=number))
            finish(keep=own.choice([0, 0, 2, 5]))
    finish(keep=0)
    if own.random() < 0.5:
        dist.destroy_process_group()


def main(first_seed, count):
    with tempfile.TemporaryDirectory() as folder:
        running = []
        for seed in range(first_seed, first_seed + count):
            size = 2 + seed % 3
            arguments = (seed, size, folder)
            running.append(mp.start_processes(run_rank, arguments, size, join=False, start_method="fork"))
            while running and (len(running) == AT_ONCE or seed == first_seed + count - 1):
                if running[0].join():
                    running.pop(0)
                    print("finished")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
