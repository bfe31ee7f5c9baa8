"""A sweep over learning rates. Nobody stops the thread that reads ahead, so no worker ever exits."""

import itertools
import queue
import socket
import threading

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


class ReadAhead:
    def __init__(self, loader):
        self.batches = queue.Queue(1)
        threading.Thread(target=self.feed, args=(list(loader),), name="feeder").start()

    def feed(self, epoch):
        for batch in itertools.cycle(epoch):
            self.batches.put(batch)  # it blocks here


def fit(rank, port, rate):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    loader = torch.utils.data.DataLoader(torch.rand(12, 3), 4, num_workers=1, persistent_workers=True)
    source, weight = ReadAhead(loader), torch.zeros(3)
    source.loader = loader
    for _ in range(5):
        error = weight - source.batches.get().mean(0)
        dist.all_reduce(error)
        weight -= rate * error
    dist.destroy_process_group()


if __name__ == "__main__":
    for rate in (0.1, 0.01):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        mp.start_processes(fit, (port, rate), nprocs=2, start_method="fork")
        print(f"rate {rate} done", flush=True)
