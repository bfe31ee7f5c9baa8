"""Trains a small CNN on handwritten digits. It is a plain DDP script, so torchrun runs it too."""

import contextlib
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 12
BATCH_SIZE = 32
HELD_OUT = 360


def split_digits() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels))
    kept, held_out = order[HELD_OUT:], order[:HELD_OUT]
    return TensorDataset(images[kept], labels[kept]), TensorDataset(images[held_out], labels[held_out])


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, data: TensorDataset) -> None:
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, BATCH_SIZE, sampler=sampler)
    steps = EPOCHS * len(loader)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "steps")
    progress = Progress(*columns)
    bar = progress.add_task("", total=steps)
    # Where the output is no terminal, Rich prints only the finished bar.
    with progress if dist.get_rank() == 0 else contextlib.nullcontext():
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.update(bar, advance=1, description=f"epoch {epoch + 1:2}, loss {loss.item():.3f}")


@torch.no_grad()
def count_correct(model: nn.Module, data: TensorDataset) -> int:
    """Each rank scores its share of the images."""
    images, labels = (tensor[dist.get_rank() :: dist.get_world_size()] for tensor in data.tensors)
    correct = (model.eval()(images).argmax(dim=1) == labels).sum()
    dist.all_reduce(correct)
    return int(correct)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    training, held_out = split_digits()
    model = DistributedDataParallel(make_model())
    started = time.perf_counter()
    train(model, training)
    seconds = time.perf_counter() - started
    accuracy = count_correct(model, held_out) / len(held_out)
    if dist.get_rank() == 0:
        print(
            f"accuracy {accuracy:.1%} on {len(held_out)} held-out images, after {seconds:.1f} s of training"
        )
        Path("metrics.json").write_text(json.dumps({"accuracy": accuracy}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
