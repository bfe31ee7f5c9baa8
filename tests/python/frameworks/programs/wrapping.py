"""`prepare` and `backward` of the framework that the first argument names."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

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
