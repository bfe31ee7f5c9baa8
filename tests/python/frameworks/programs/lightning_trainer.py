"""Lightning's Trainer, with validation and checkpoints."""

import sys

import lightning
import torch
from common import make_data, make_model, write_outcome
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.losses = make_model(), []

    def training_step(self, batch):
        loss = mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

    def on_validation_end(self):
        self.losses.append(self.trainer.callback_metrics["validation"].item())

    def on_train_end(self):
        write_outcome(self.losses, self.parameters())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    lightning.seed_everything(0)
    strategy = sys.argv[1] if sys.argv[1:] else "ddp"
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3)
    training, validation = DataLoader(make_data(), 4, shuffle=True), DataLoader(make_data(), 8)
    trainer.fit(Regressor(), training, validation)
