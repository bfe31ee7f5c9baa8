"""FSDP2 on a CPU mesh."""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ..registry import case
from ..training import expect_trained_as_in_one_process, make_model, train


def shard(mesh):
    model = make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def whole_parameters(model):
    return [parameter.full_tensor() for parameter in model.parameters()]


@case()
def test_fsdp2_trains_as_one_process_would(world):
    model = train(shard(init_device_mesh("cpu", (world.size,))), [world.rank])
    expect_trained_as_in_one_process(world, whole_parameters(model))


@case(min_ranks=2)
def test_fsdp2_divides_gradients_by_a_custom_factor(world):
    # This makes FSDP2 reduce with PREMUL_SUM.
    model = shard(init_device_mesh("cpu", (world.size,)))
    for module in (model[0], model[2], model):
        module.set_gradient_divide_factor(2.0 * world.size)
    expect_trained_as_in_one_process(world, whole_parameters(train(model, [world.rank])), rate=0.25)


@case(min_ranks=4)
def test_fsdp2_trains_on_a_mesh_of_replicas_and_shards(world):
    replicas = 2 if world.size % 2 == 0 else 1
    mesh = init_device_mesh("cpu", (replicas, world.size // replicas), mesh_dim_names=("replica", "shard"))
    expect_trained_as_in_one_process(world, whole_parameters(train(shard(mesh), [world.rank])))
