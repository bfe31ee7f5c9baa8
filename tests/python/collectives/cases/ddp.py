"""DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ..registry import case
from ..training import STEPS, expect_trained_as_in_one_process, loss_of, make_model, train
from ..world import wait_until

SMALL_BUCKETS = {"bucket_cap_mb": 0.001}


def wrap(world, **options) -> DistributedDataParallel:
    # Each rank starts from other weights, which DDP must replace with rank 0's.
    return DistributedDataParallel(make_model(seed=world.rank), **options)


@case()
def test_ddp_trains_as_one_process_would(world):
    for options in (
        {},
        {"gradient_as_bucket_view": True, **SMALL_BUCKETS},
        {"find_unused_parameters": True, **SMALL_BUCKETS},
        {"static_graph": True},
    ):
        expect_trained_as_in_one_process(world, train(wrap(world, **options), [world.rank]).parameters())


@case()
def test_ddp_averages_sparse_gradients(world):
    model = DistributedDataParallel(nn.Embedding(world.size + 1, 2, sparse=True))
    model(torch.arange(world.rank + 1)).sum().backward()
    uses = torch.arange(world.size, -1, -1.0)
    world.expect_close(model.module.weight.grad.to_dense(), (uses / world.size)[:, None].expand(-1, 2))


@case(min_ranks=2)
def test_first_bucket_is_reduced_while_backward_still_runs(world):
    # DDP settles its buckets in the first steps. As views, gradients show a bucket's result at once.
    model = train(wrap(world, gradient_as_bucket_view=True, **SMALL_BUCKETS), [world.rank], rate=0)
    reference = make_model()
    loss_of(reference, STEPS, world.ranks).backward()
    held = []

    def hold_backward(_):
        last, expected = model.module[-1].weight, reference[-1].weight.grad
        wait_until(lambda: torch.allclose(last.grad, expected, atol=1e-6), "the last layer's mean gradient")
        held.append(True)

    model.module[0].weight.register_hook(hold_backward)
    model.zero_grad()
    loss_of(model, STEPS, [world.rank]).backward()
    world.expect_equal(held, [True], "calls of the hook")


@case(each=[default_hooks.allreduce_hook, default_hooks.fp16_compress_hook])
def test_ddp_trains_through_torchs_own_hook(world, hook):
    model = wrap(world, **SMALL_BUCKETS)
    model.register_comm_hook(None, hook)
    tolerance = 2e-3 if hook is default_hooks.fp16_compress_hook else 1e-5
    expect_trained_as_in_one_process(world, train(model, [world.rank]).parameters(), tolerance=tolerance)


@case()
def test_ddp_trains_through_a_hook_that_chains_two_collectives(world):
    def hook(_, bucket):
        def reduce_again(done):
            total = dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]
            return total / world.size**2

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(reduce_again)

    # One bucket: with more, the ranks could order the calls differently.
    model = wrap(world)
    model.register_comm_hook(None, hook)
    expect_trained_as_in_one_process(world, train(model, [world.rank]).parameters())
