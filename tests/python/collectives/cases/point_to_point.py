"""How sends meet receives."""

import random
import time

import torch
import torch.distributed as dist

from ..registry import case
from ..values import seeded

SMALL_AND_LARGE = (3, 300_001)


def neighbours(world) -> tuple[int, int]:
    return (world.rank - 1) % world.size, (world.rank + 1) % world.size


def wait_for_all(works) -> None:
    for work in works:
        work.wait()


@case(min_ranks=2)
def test_tags_may_be_received_in_another_order(world):
    source, target = neighbours(world)
    counts = {0: 5, 7: 300_001, 2**31 - 1: 1, 3: 70_000, 4: 0}
    sends = [dist.isend(seeded((world.rank, tag), (counts[tag],)), target, tag=tag) for tag in counts]
    for tag in reversed(counts):
        tensor = torch.empty(counts[tag])
        dist.recv(tensor, source, tag=tag)
        world.expect_equal(tensor, seeded((source, tag), tensor.shape), f"tag {tag}")
    wait_for_all(sends)


@case(min_ranks=2)
def test_messages_with_one_tag_keep_their_order(world):
    source, target = neighbours(world)
    counts = [100_000, 1, 1, 100_000, 20, 1]
    sends = [dist.isend(seeded((world.rank, i), (count,)), target) for i, count in enumerate(counts)]
    tensors = [torch.empty(count) for count in counts]
    wait_for_all([dist.irecv(tensor, source) for tensor in tensors] + sends)
    for i, tensor in enumerate(tensors):
        world.expect_equal(tensor, seeded((source, i), tensor.shape), f"message {i}")


@case(min_ranks=2)
def test_receive_from_any_source_names_the_sender(world):
    for count in SMALL_AND_LARGE:
        if world.rank != 1:
            dist.send(seeded((world.rank,), (count,)), 1, tag=count)
            continue
        senders = []
        for _ in range(world.size - 1):
            tensor = torch.empty(count)
            senders.append(dist.recv(tensor, tag=count))
            world.expect_equal(tensor, seeded((senders[-1],), (count,)))
        world.expect_equal(sorted(senders), [rank for rank in world.ranks if rank != 1], "senders")


@case(min_ranks=2)
def test_receive_from_any_source_takes_only_its_own_tag(world):
    source, target = neighbours(world)
    sends = [dist.isend(torch.tensor([tag]), target, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        tensor = torch.tensor([0])
        work = dist.irecv(tensor, tag=tag)
        work.wait()
        world.expect_equal((tensor.item(), work._source_rank()), (tag, source))
    wait_for_all(sends)


@case(min_ranks=2)
def test_batched_sends_and_receives_reach_every_peer(world):
    peers = [rank for rank in world.ranks if rank != world.rank]
    for count in SMALL_AND_LARGE:
        tensors = {peer: torch.empty(count) for peer in peers}
        batch = [dist.P2POp(dist.isend, seeded((world.rank, peer), (count,)), peer) for peer in peers]
        batch += [dist.P2POp(dist.irecv, tensors[peer], peer) for peer in peers]
        wait_for_all(dist.batch_isend_irecv(batch))
        for peer in peers:
            world.expect_equal(tensors[peer], seeded((peer, world.rank), (count,)), f"from rank {peer}")


@case(min_ranks=2)
def test_larger_receive_buffer_keeps_its_tail(world):
    source, target = neighbours(world)
    for count in SMALL_AND_LARGE:
        for step in (1, 2):
            sending = dist.isend(seeded((world.rank,), (count,)), target)
            tensor = torch.full(((count + 10) * step,), 7.0)[::step]
            dist.recv(tensor, source)
            sending.wait()
            world.expect_equal(tensor, torch.cat([seeded((source,), (count,)), torch.full((10,), 7.0)]))


@case(min_ranks=2)
def test_hundreds_of_messages_may_be_outstanding(world):
    source, target = neighbours(world)
    tags = list(range(300))
    sends = [dist.isend(seeded((world.rank, tag), (1 + tag * 7,)), target, tag=tag) for tag in tags]
    random.Random(world.rank).shuffle(tags)
    tensors = {tag: torch.empty(1 + tag * 7) for tag in tags}
    wait_for_all([dist.irecv(tensors[tag], source, tag=tag) for tag in tags] + sends)
    for tag, tensor in tensors.items():
        world.expect_equal(tensor, seeded((source, tag), tensor.shape), f"tag {tag}")


@case(min_ranks=2)
def test_send_completes_only_once_its_receive_is_posted(world):
    if world.rank == 0:
        world.signal("sending")
        dist.send(torch.ones(1), 1)
        world.expect(world.signalled("receiving"), "the send returned before the receive was posted")
    elif world.rank == 1:
        world.await_signal("sending")
        time.sleep(0.1)
        world.signal("receiving")
        dist.recv(torch.empty(1), 0)


@case(min_ranks=2)
def test_messages_move_while_the_other_side_makes_no_call(world):
    message = seeded((0,), (300_001,))
    tensor = torch.empty_like(message)
    if world.rank == 0:
        works = [dist.isend(message, 1), dist.irecv(tensor, 1)]
        world.signal("posted")
        world.await_signal("echoed")
        wait_for_all(works)
        world.expect_equal(tensor, message)
    elif world.rank == 1:
        world.await_signal("posted")
        dist.recv(tensor, 0)
        dist.send(tensor, 0)
        world.signal("echoed")


@case(min_ranks=2)
def test_pending_messages_do_not_hold_up_collectives(world):
    source, target = neighbours(world)
    sending = dist.isend(seeded((world.rank,), (300_001,)), target)
    world.expect_group_works()
    tensor = torch.empty(300_001)
    dist.recv(tensor, source)
    sending.wait()
    world.expect_equal(tensor, seeded((source,), tensor.shape))
