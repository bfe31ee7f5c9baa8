"""Trains a small CNN on handwritten digits with `instep.Job`, twice: calmly, and then with faults.

The second time, rank 1 gets one more batch, which fits in no memory, and later it is killed.
"""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import instep

EPOCHS = 6
BATCH_SIZE = 32
HELD_OUT = 360
OVERSIZED_IN_EPOCH = 2
KILLED_IN_STEP = 100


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


def oversized_batch() -> list[torch.Tensor]:
    """Views that take no memory. The model needs petabytes for them, which the system refuses at once."""
    return [torch.zeros(1).expand(10**13, 1, 8, 8), torch.tensor(0).expand(10**13)]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(model: nn.Module, data: TensorDataset, name: str, faulty: bool) -> None:
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, BATCH_SIZE, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=EPOCHS * len(loader))
    job = instep.Job({"model": model, "optimizer": optimizer, "schedule": schedule}, name=name)

    for epoch in job.epochs(EPOCHS):
        sampler.set_epoch(epoch)
        batches = list(loader)
        if faulty and epoch == OVERSIZED_IN_EPOCH:
            batches.insert(10, oversized_batch())
        for images, labels in job.batches(batches):
            with job.step() as step:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
                if faulty and job.step_count == KILLED_IN_STEP and not job.resumed:
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()
                optimizer.step()
                schedule.step()
                step.record(loss=loss)
        say(f"{name:6}  step {job.step_count:3}, loss {job.metrics()['loss']:.6f}")


@torch.no_grad()
def count_correct(model: nn.Module, data: TensorDataset) -> int:
    """Each rank scores its share of the images."""
    images, labels = (tensor[dist.get_rank() :: dist.get_world_size()] for tensor in data.tensors)
    correct = (model.eval()(images).argmax(dim=1) == labels).sum()
    dist.all_reduce(correct)
    return int(correct)


def run(name: str, *, faulty: bool) -> None:
    torch.manual_seed(0)
    training, held_out = split_digits()
    model = DistributedDataParallel(make_model())
    train(model, training, name, faulty)
    accuracy = count_correct(model, held_out) / len(held_out)
    result = Path(f"{name}.json")
    # A restart runs the script from the top. The calm run's result must stay the one from before the kill.
    if dist.get_rank() == 0 and not result.exists():
        say(f"{name:6}  accuracy {accuracy:.1%} on {len(held_out)} held-out images\n")
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        result.write_text(json.dumps({"accuracy": accuracy, "weights": weights.hex()}))


def main() -> None:
    dist.init_process_group("gloo")
    run("calm", faulty=False)
    run("faults", faulty=dist.get_rank() == 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
