"""Loses the same steps under the framework that is named and under plain DDP, and compares the weights."""

import torch
import torch.distributed as dist
from common import make_data, make_model
from torch.nn.functional import mse_loss
from wrapping import backward, prepare

import instep

# By the rank and by how many batches it has begun. Rank 1 drops more, so it ends with a filler.
FAULTS = {(1, 1): "forward", (0, 4): "backward", (1, 6): "backward"}


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")


def train(model, optimizer, loader, backward, accumulate):
    job = instep.Job({"model": model, "optimizer": optimizer})
    begun = 0
    for item in job.batches(loader, accumulate=accumulate):
        with job.step():
            optimizer.zero_grad()
            for inputs, targets in item if accumulate else [item]:
                fault = FAULTS.get((dist.get_rank(), begun))
                begun += 1
                outputs = model(inputs)
                if fault == "forward":
                    run_out_of_memory()
                if fault == "backward":
                    outputs.register_hook(run_out_of_memory)
                backward(mse_loss(outputs, targets))
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def remember(loader, batches):
    for batch in loader:
        batches.append(batch)
        yield batch


for accumulate in None, 2:
    model, batches = make_model(), []
    model, optimizer, loader = prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), make_data())
    wrapped = train(model, optimizer, remember(loader, batches), backward, accumulate)
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    untrained = torch.nn.utils.parameters_to_vector(model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    plain = train(model, optimizer, batches, torch.Tensor.backward, accumulate)
    print("trained alike:", wrapped.equal(plain) and not plain.equal(untrained))
