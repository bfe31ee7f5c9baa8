"""A small language model learns the text of this file, from an endless stream, with gradient accumulation.

Run it with: instep run --nproc-per-node 2 examples/language_model.py
"""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import instep

TEXT = torch.tensor(list(Path(__file__).read_bytes()))
CONTEXT, WIDTH = 16, 32
STEPS, REPORT_EVERY = 60, 20


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden: torch.Tensor = self.layer(self.tokens(tokens) + self.places, mask, is_causal=True)
        return hidden @ self.tokens.weight.T


def passages(seed: int) -> Iterator[torch.Tensor]:
    windows, chance = TEXT.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(seed)
    while True:
        yield windows[torch.randint(len(windows), (8,), generator=chance)]


def train() -> tuple[dict[int, float], nn.Module]:
    torch.manual_seed(dist.get_rank())
    model = DDP(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)

    job = instep.Job({"model": model, "optimizer": optimizer, "scheduler": scheduler})
    losses = {}
    for batches in job.batches(passages(seed=dist.get_rank()), accumulate=3):
        with job.step() as step:
            optimizer.zero_grad()
            for tokens in batches:  # the ranks exchange gradients only for the last
                loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
                if not loss.isfinite():
                    step.skip(f"the loss is {loss}")
                (loss / len(batches)).backward()
                step.record(loss=loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        if step.committed and job.step_count % REPORT_EVERY == 0:
            losses[job.step_count] = job.metrics()["loss"]
        if job.step_count == STEPS:
            job.stop()
    return losses, model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    losses, _ = train()
    if dist.get_rank() == 0:
        print(*(f"step {step}: loss {loss:.2f}" for step, loss in losses.items()), sep="\n")
    dist.destroy_process_group()
