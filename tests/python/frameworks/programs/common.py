"""The programs' model and data, and what they leave for the tests to compare."""

import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def make_data():
    inputs = torch.randn(48, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :4] - inputs[:, 4:])


def write_outcome(losses, weights):
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().contiguous().numpy())
    outcome = {
        "losses": losses,
        "weights": digest.hexdigest(),
        "guarded": "instep-group" in Path("/proc/self/maps").read_text(),
    }
    Path(f"{Path(sys.argv[0]).stem}-{dist.get_rank()}.outcome").write_text(json.dumps(outcome))
