"""Rank 0 alone validates, through the DDP wrapper of a model with BatchNorm. Every rank gets the score.

Run it with: instep run --nproc-per-node 2 examples/validation.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import instep


def points(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The label says whether a point's two coordinates have the same sign."""
    inputs = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs.prod(1) > 0).long()


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    model.eval()  # job.once puts the mode back
    inputs, labels = points(1000, seed=1)
    return float((model(inputs).argmax(1) == labels).float().mean())


def train() -> tuple[list[float], nn.Module]:
    torch.manual_seed(0)
    dataset = TensorDataset(*points(1024, seed=0))
    loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
    model = DDP(nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)

    job = instep.Job({"model": model, "optimizer": optimizer, "scheduler": scheduler})
    scores = []
    for _ in job.epochs(4):  # also sets the sampler's epoch
        for inputs, labels in job.batches(loader):
            with job.step():
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        scores.append(job.once(accuracy, model))
        scheduler.step(scores[-1])
    return scores, model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    scores, _ = train()
    if dist.get_rank() == 0:
        print("accuracy after each epoch:", *(f"{score:.3f}" for score in scores))
    dist.destroy_process_group()
