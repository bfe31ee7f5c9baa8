"""Short DDP programs for two or four ranks, correct and faulty. Arguments: the names of those to run."""

import copy
import itertools
import os
import pickle
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset

import instep

DATA = list(torch.linspace(-1, 1, 48 * 4).reshape(48, 4))


def network():
    return nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def loss_of(model, batch=None):
    return model(torch.randn(8, 4) + dist.get_rank() if batch is None else batch).sub(1).square().mean()


def step(model, optimizer, batch=None):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()  # drifts


def train(model, optimizer=None, steps=10):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        step(model, optimizer)


def shuffled(dataset=DATA, **options):
    return DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset, **options))


def epoch_of(model, optimizer, batches):
    for batch in batches:  # repeats
        step(model, optimizer, batch)


def lose_steps(model, optimizer, edit=lambda job: None):
    job = instep.Job({"model": model, "optimizer": optimizer})
    for index in job.batches(range(20)):
        with job.step() as transaction:
            optimizer.zero_grad()
            loss_of(model).backward()
            if index % 9 == dist.get_rank():
                transaction.skip("planted")
            edit(job)
            optimizer.step()  # drifts in a Job


def correct_accumulation():
    optimizer = sgd(model := DDP(network()))
    for _ in range(10):
        with model.no_sync():
            loss_of(model).backward()
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def correct_local_sgd_under_no_sync():
    optimizer = sgd(model := DDP(network()))
    for _ in range(6):
        train(model, optimizer, 2)
        with model.no_sync():
            train(model, optimizer, 1)


def correct_one_local_update_between_two_looks():
    optimizer = sgd(model := DDP(network()))
    train(model, optimizer, 11)
    with model.no_sync():
        train(model, optimizer, 1)
    train(model, optimizer, 25)


def correct_local_sgd_in_a_closure():
    optimizer = sgd(model := DDP(network()))

    def closure():
        with model.no_sync():
            loss_of(model).backward()

    for _ in range(6):
        optimizer.step(closure)


def correct_averaging_by_hand_after_each_update():
    optimizer = sgd(model := DDP(network()))
    for _ in range(6):
        step(model.module, optimizer)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(dist.get_world_size()))


def correct_own_perturbation_before_each_update():
    class Undoing(torch.optim.Optimizer):
        def step(self):
            bias.data.copy_(before - 0.05 * bias.grad)

    bias = (model := DDP(network())).module[2].bias
    optimizer = Undoing([bias], {})
    for _ in range(6):
        before = bias.detach().clone()
        bias.data += torch.randn(1) + dist.get_rank()
        step(model, optimizer)


class WholeSGD(torch.optim.SGD):
    def __getstate__(self):
        return vars(self)


def correct_copies_of_an_optimizer_with_its_hooks():
    model = DDP(network())
    optimizer = WholeSGD(model.parameters(), lr=0.05)
    for _ in range(6):
        step(model, optimizer)
        saved = pickle.dumps(optimizer)
        assert b"instep" not in saved
        pickle.loads(saved).step()
        copy.deepcopy(optimizer).step()


def correct_post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks

    model, (alone, _) = DDP(network()), dist.new_subgroups(1)
    model.register_comm_hook(hooks.PostLocalSGDState(None, alone, 2), hooks.post_localSGD_hook)
    train(model)


def correct_join():
    optimizer = sgd(model := DDP(network()))
    for _ in range(3):
        with model.join():
            train(model, optimizer, 3 + dist.get_rank())
    train(model, optimizer, 20)


def correct_ignored_parameters():
    DDP._set_params_and_buffers_to_ignore_for_model(module := network(), ["2.weight", "2.bias"])
    train(DDP(module))


def correct_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05))


def correct_subgroups():
    train(DDP(network(), process_group=dist.new_subgroups(dist.get_world_size() // 2)[0]))


def correct_twin_models_and_a_local_head():
    models, head = [DDP(network()), DDP(network())], network()
    if dist.get_rank() == 0:
        train(copy.deepcopy(models[0].module))
    optimizers = [torch.optim.SGD([*it.parameters(), *head.parameters()], lr=0.05) for it in models]
    for _, (model, optimizer) in itertools.product(range(10), zip(models, optimizers, strict=True)):
        optimizer.zero_grad()
        (loss_of(model) + loss_of(head)).backward()
        optimizer.step()


def correct_empty_update_on_one_rank():
    optimizer = sgd(model := DDP(network()))
    if dist.get_rank() == 0:
        optimizer.step()
    train(model, optimizer)


def correct_lost_steps():
    lose_steps(model := DDP(network()), sgd(model))


def correct_samplers():
    optimizer = sgd(model := DDP(network()))
    training, validation, in_order = shuffled(), shuffled(), shuffled(shuffle=False)
    for epoch in range(4):
        training.sampler.set_epoch(epoch)
        epoch_of(model, optimizer, training)
        with torch.no_grad():
            sum(loss_of(model.module, batch) for batch in validation)
        epoch_of(model, optimizer, in_order)


def correct_new_sampler_with_a_new_seed_or_new_data():
    optimizer, dataset = sgd(model := DDP(network())), Subset(DATA, range(12))
    for epoch in range(3):
        epoch_of(model, optimizer, shuffled(dataset, seed=epoch))
    for epoch in range(3):
        epoch_of(model, optimizer, shuffled(Subset(DATA, range(12 * epoch, 12 * epoch + 12))))


def correct_epoch_in_disjoint_parts():
    optimizer, dataset = sgd(model := DDP(network())), Subset(DATA, range(48))
    rank, size = dist.get_rank(), dist.get_world_size()
    for part in range(2):
        epoch_of(model, optimizer, shuffled(dataset, num_replicas=2 * size, rank=part * size + rank))


def correct_validation_batch_after_each_step():
    optimizer = sgd(model := DDP(network()))
    validation = itertools.chain.from_iterable(itertools.repeat(shuffled(DATA[:24])))
    for _ in range(20):
        step(model, optimizer)
        with torch.no_grad():
            loss_of(model, next(validation))


def correct_peeks_and_a_single_epoch():
    optimizer, loader = sgd(model := DDP(network())), shuffled()
    step(model, optimizer, next(iter(loader)))
    epoch_of(model, optimizer, itertools.islice(loader, 3))
    epoch_of(model, optimizer, loader)
    next(iter(loader))
    train(model, optimizer)


def correct_sweep_on_one_order():
    loader = shuffled()
    for _ in range(3):
        epoch_of(model := DDP(network()), sgd(model), loader)


def correct_job_epochs():
    optimizer, loader = sgd(model := DDP(network())), shuffled()
    job = instep.Job({"model": model, "optimizer": optimizer})
    for _ in job.epochs(3):
        for batch in job.batches(loader):
            with job.step():
                step(model, optimizer, batch)


def compiled_step():
    torch._dynamo.config.error_on_recompile = True
    model = DDP(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01))
    update = torch.compile(optimizer.step, backend="eager")
    for _ in range(10):
        optimizer.zero_grad()
        loss_of(model).backward()
        update()


def seeded():
    torch.manual_seed(dist.get_rank())
    optimizer, loader = sgd(model := DDP(network())), shuffled()
    for _ in range(3):
        epoch_of(model, optimizer, loader)
        train(model, optimizer)
    sys.stdout.write(f"result {dist.get_rank()} {model.module[0].bias.tolist()} {torch.rand(1).item()}\n")


def forward_past_the_wrapper():
    model = DDP(network())
    train(model.module)


def unfrozen_after_wrapping():
    (module := network())[2].bias.requires_grad_(False)
    model = DDP(module)
    module[2].bias.requires_grad_(True)
    train(model)


def own_gradient_after_lost_steps():
    optimizer = sgd(model := DDP(network()))

    def edit(job):
        if job.step_count > 12:
            model.module[2].bias.grad += dist.get_rank()

    lose_steps(model, optimizer, edit)


def no_set_epoch():
    optimizer, loader = sgd(model := DDP(network())), shuffled()
    for _ in range(4):
        epoch_of(model, optimizer, loader)


def new_sampler_for_each_epoch():
    optimizer, dataset = sgd(model := DDP(network())), Subset(DATA, range(24))
    for _ in range(3):
        for batch in shuffled(dataset):  # repeats anew
            step(model, optimizer, batch)


def two_views_of_one_dataset():
    optimizer, dataset = sgd(model := DDP(network())), Subset(DATA, range(24))
    views = shuffled(dataset), shuffled(dataset, seed=1)
    for _ in range(3):
        for first, second in zip(*views, strict=True):  # repeats in two views
            step(model, optimizer, first + second)


def no_set_epoch_in_short_epochs_with_workers():
    optimizer = sgd(model := DDP(network()))
    loader = DataLoader(DATA, batch_size=2, sampler=DistributedSampler(DATA), num_workers=1)
    for _ in range(3):
        for _, batch in zip(range(4), loader, strict=False):  # repeats with workers
            step(model, optimizer, batch)


def main(rank=-1, size=-1, place=None):
    dist.init_process_group("gloo", place, rank=rank, world_size=size)
    for name in sys.argv[1:]:
        globals()[name]()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        sgd(network())  # its imports are slow, and the ranks inherit them
        with tempfile.TemporaryDirectory() as folder:
            arguments = 2, f"file://{folder}/store"
            torch.multiprocessing.start_processes(main, arguments, nprocs=2, start_method="fork")
