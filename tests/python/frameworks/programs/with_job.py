"""Trains twice in a Job around the framework that is named, and the second time a rank is killed."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from common import make_data, make_model
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

import instep

if sys.argv[1] == "accelerate":
    from accelerate import Accelerator

    backward = (accelerator := Accelerator(cpu=True)).backward

    def prepare(model, optimizer, data):
        return accelerator.prepare(model, optimizer, DataLoader(data, 4, shuffle=True))

elif sys.argv[1] == "fabric":
    from lightning import Fabric

    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    backward = fabric.backward

    def prepare(model, optimizer, data):
        return *fabric.setup(model, optimizer), fabric.setup_dataloaders(DataLoader(data, 4, shuffle=True))

else:
    dist.init_process_group("gloo")
    backward = torch.Tensor.backward

    def prepare(model, optimizer, data):
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        return model, optimizer, DataLoader(data, 4, sampler=DistributedSampler(data))


def train(fatal_step):
    model = make_model()
    model, optimizer, loader = prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), make_data())
    job = instep.Job({"model": model, "optimizer": optimizer})
    for _ in job.epochs(3):
        for inputs, targets in job.batches(loader):
            with job.step():
                optimizer.zero_grad()
                loss = mse_loss(model(inputs), targets)
                if (job.step_count, dist.get_rank(), job.resumed) == (fatal_step, 1, False):
                    os.kill(os.getpid(), signal.SIGKILL)
                backward(loss)
                optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


calm, disturbed = train(None), train(8)
print("trained:", not calm.equal(torch.nn.utils.parameters_to_vector(make_model().parameters())))
print("same weights:", calm.equal(disturbed))
