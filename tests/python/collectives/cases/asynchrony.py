"""async_op=True, futures and their callbacks."""

import contextlib

import torch
import torch.distributed as dist

from ..operations import COLLECTIVES
from ..registry import case
from ..trial import Trial
from ..world import wait_until


@contextlib.contextmanager
def ahead_of_the_others(world, early=0):
    """The other ranks enter the block only when `early` has left it."""
    if world.rank != early:
        world.await_signal(f"{early} called")
    yield
    if world.rank == early:
        world.signal(f"{early} called")


@case(each=COLLECTIVES, min_ranks=2)
def test_call_returns_before_the_peers_arrive_and_completes_with_no_wait(world, operation):
    # Rank 0 is the root.
    for early in (0, world.size - 1):

        def never_waiting(start, early=early):
            with ahead_of_the_others(world, early):
                handle = start(True)
            wait_until(getattr(handle, "is_completed", None) or handle.done, "the call to complete")

        Trial(world, operation, shape=(30_001,), manner=never_waiting).run()


@case(min_ranks=2)
def test_call_is_not_complete_until_the_peers_have_made_it(world):
    with ahead_of_the_others(world):
        works = [dist.all_reduce(torch.ones(1), async_op=True), dist.barrier(async_op=True)]
        if world.rank == 0:
            world.expect(not any(work.is_completed() for work in works), "complete with no peer")
            world.expect(not any(work.get_future().done() for work in works), "a value with no peer")
    for work in works:
        world.expect_equal(work.wait(), True, "wait()")
        world.expect(work.is_completed(), "not complete after wait()")


@case()
def test_future_result_reports_success(world):
    outcome = dist.all_reduce(torch.ones(1), async_op=True).get_future_result().wait()
    world.expect_equal(outcome, torch._C._distributed_c10d.WorkResult.SUCCESS.value)


@case(min_ranks=2)
def test_sparse_all_reduce_returns_before_the_peers_arrive(world):
    tensor = torch.eye(world.size)[world.rank].to_sparse()
    with ahead_of_the_others(world):
        work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    world.expect_equal(tensor.to_dense(), torch.ones(world.size))


@case()
def test_many_calls_may_be_outstanding_and_awaited_in_any_order(world):
    tensors = [torch.full((1 + index**2 * 5,), float(index)) for index in range(100)]
    with ahead_of_the_others(world):
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    world.expect_group_works()
    for index in reversed(range(100)):
        works[index].wait()
        world.expect_equal(tensors[index], torch.full_like(tensors[index], index * world.size))


@case(min_ranks=2)
def test_call_goes_on_when_its_work_and_tensor_are_dropped(world):
    with ahead_of_the_others(world):
        if world.rank == 0:
            dist.all_reduce(torch.ones(300_000), async_op=True)
            torch.full((300_000,), 9.0)  # takes over the memory, if it was freed
    if world.rank != 0:
        tensor = torch.ones(300_000)
        dist.all_reduce(tensor)
        world.expect_equal(tensor, torch.full_like(tensor, world.size))


@case()
def test_futures_hold_the_output_tensors(world):
    def mine():
        return torch.tensor([world.rank + 1.0])

    parts = [torch.tensor([rank + 1.0]) for rank in world.ranks]
    outputs = [torch.empty(1) for _ in world.ranks]
    calls = {
        "all_reduce": (dist.all_reduce(mine(), async_op=True), [sum(parts)]),
        "broadcast": (dist.broadcast(mine(), 0, async_op=True), parts[:1]),
        "all_gather": (dist.all_gather(outputs, mine(), async_op=True), parts),
        "all_to_all_single": (
            dist.all_to_all_single(torch.empty(world.size), mine().repeat(world.size), async_op=True),
            [torch.cat(parts)],
        ),
    }
    for name, (work, expected) in calls.items():
        value = work.get_future().wait()
        world.expect_equal([part.tolist() for part in value], [part.tolist() for part in expected], name)


@case()
def test_future_taken_after_completion_has_its_value(world):
    work = dist.all_reduce(torch.ones(3), async_op=True)
    work.wait()
    world.expect_equal(work.get_future().wait()[0], torch.full((3,), float(world.size)))


@case()
def test_callbacks_run_in_a_chain_with_no_wait(world):
    with ahead_of_the_others(world):
        future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
        future = future.then(lambda done: done.value()[0] * 2).then(lambda done: done.value() + 1)
    wait_until(future.done, "the callbacks")
    world.expect_equal(future.value(), torch.full((3,), world.size * 2 + 1.0))


@case()
def test_callback_may_make_a_further_collective_and_wait_for_it(world):
    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    def reduce_and_block(done):
        dist.all_reduce(done.value())
        return done.value()

    with ahead_of_the_others(world):
        future = dist.all_reduce(torch.ones(50_000), async_op=True).get_future()
        future = future.then(reduce_again).then(reduce_and_block)
    world.expect_equal(future.wait(), torch.full((50_000,), float(world.size**3)))


@case()
def test_error_in_a_callback_reaches_its_future_and_spares_the_group(world):
    def fail(_):
        raise ValueError("planted in a callback")

    with ahead_of_the_others(world):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(fail)
    with world.expect_refusal("planted in a callback"):
        future.wait()
    world.expect_group_works()
