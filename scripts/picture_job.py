"""The job in docs/report.png: the demo's CNN meets a slow disk, an oversized batch and a killed rank."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import instep
from instep.demo._train import make_model, oversized_batch, split_digits

EPOCHS = 24
SLOW_EPOCHS = range(5, 9)
OVERSIZED_AT = {(3, 4), (19, 7)}  # epochs and batches
KILLED_AT = 14, 5


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rank, (data, _) = dist.get_rank(), split_digits()
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters())
    job = instep.Job({"model": model, "optimizer": optimizer})

    def read(samples: list[object]) -> object:
        time.sleep(0.15 if rank == 2 and epoch in SLOW_EPOCHS else 0)
        return default_collate(samples)

    loader = DataLoader(data, 32, sampler=DistributedSampler(data), collate_fn=read)
    for epoch in job.epochs(EPOCHS):
        for batch in job.batches(loader):
            place = epoch, job.batch_index
            images, labels = oversized_batch() if rank == 1 and place in OVERSIZED_AT else batch
            with job.step():
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                time.sleep(0.08)  # as if a device were at work
                if rank == 3 and place == KILLED_AT and not job.resumed:
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()
                optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
