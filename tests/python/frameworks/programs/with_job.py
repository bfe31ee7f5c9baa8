"""Trains twice in a Job around the framework that is named, and the second time a rank is killed."""

import os
import signal

import torch
import torch.distributed as dist
from common import make_data, make_model
from torch.nn.functional import mse_loss
from wrapping import backward, prepare

import instep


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
