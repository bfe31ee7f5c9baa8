"""A rank is killed under Lightning's Trainer, and the job goes on after its last finished step.

Run it with: instep run --nproc-per-node 2 examples/callbacks/with_lightning.py
"""

import os
import signal

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from instep.lightning import Resilient


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        if (self.global_step, self.global_rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


lightning.seed_everything(0)
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    max_epochs=3,
    callbacks=[Resilient()],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Regression(), loader)
trainer.print(f"finished after {trainer.global_step} steps")
