"""A DDP script with a common bug: one rank skips a batch that the other trains on."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    batches = torch.ones(10, 4, 8)
    if dist.get_rank() == 1:
        batches[6, 0, 0] = torch.nan

    for batch in batches:
        if batch.isnan().any():
            continue  # the bug
        loss = model(batch).square().mean()
        loss.backward()

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
