"""With two ranks an epoch has 7 batches, and so 4 steps where two are accumulated."""

import os

import lightning
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, IterableDataset

import instep
from callbacks.trainee import Trainee, network, noise, samples
from instep.lightning import Resilient

trainee = Trainee()


class Optimizer(torch.optim.AdamW):
    def step(self, closure=None):
        loss = closure()
        self.param_groups[0]["params"][0].data.mul_(0.999)
        trainee.at("update", self.trainer.global_step)
        super().step()
        return loss


class Model(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.network = network(width)
        if trainee.get("average"):
            del self.network[1]  # an average of each rank's own buffers would come from the donor

    def loss_of(self, batch):
        return (self.network(batch["inputs"]) + noise() - batch["labels"]).square().mean()

    def on_fit_start(self):
        trainee.seed_by_rank()

    def training_step(self, batch, batch_idx):
        trainee.note_batch(self.global_step, batch["index"])
        loss = self.loss_of(batch)
        trainee.at("second forward" if batch_idx % 2 else "forward", self.global_step)
        trainee.in_backward(loss, self.global_step)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=4)
        return loss

    def on_before_optimizer_step(self, optimizer):
        trainee.at("before update", self.global_step)

    def on_train_batch_end(self, *_):
        trainee.at("batch end", self.global_step)
        if trainee.get("barrier at batch end"):
            self.trainer.strategy.barrier()

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1:
            trainee.at("validation", self.global_step)
        self.log("error", self.loss_of(batch), sync_dist=True, batch_size=4)

    def on_train_epoch_end(self):
        trainee.at("epoch end", self.global_step)

    def configure_optimizers(self):
        optimizer = Optimizer(self.parameters(), lr=0.05)
        optimizer.trainer = self.trainer
        rates = torch.optim.lr_scheduler
        # It lowers the rate in each epoch but the first, so one step too many or too few shows.
        plateau = rates.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.99)
        return [optimizer], [
            {"scheduler": rates.ExponentialLR(optimizer, 0.98), "interval": "step"},
            {"scheduler": rates.StepLR(optimizer, 1, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch", "reduce_on_plateau": True},
        ]

    def on_train_end(self):
        trainer = self.trainer
        trainee.finish(
            weights=self.state_dict(),
            optimizers=[it.state_dict() for it in trainer.optimizers],
            schedulers=[it.scheduler.state_dict() for it in trainer.lr_scheduler_configs],
            callbacks=[it.state_dict() for it in trainer.callbacks if isinstance(it, WATCHED)],
            metrics=dict(trainer.callback_metrics),
            counts=[trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx],
            logged_steps=trainer.fit_loop.epoch_loop._batches_that_stepped,
        )


class TwoOptimizers(Model):
    """Its second backward pass comes after its first update."""

    def __init__(self):
        super().__init__()
        self.other = network()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        step = self.global_step // 2
        trainee.note_batch(step, batch["index"])
        for optimizer, part in zip(self.optimizers(), (self.network, self.other), strict=True):
            optimizer.zero_grad()
            self.manual_backward((part(batch["inputs"]) - batch["labels"]).square().mean())
            optimizer.step()
            trainee.at("between updates", step)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.network, self.other)]


class Average(lightning.Callback):
    """It swaps its weights in to validate, and instep does not know it."""

    def on_fit_start(self, trainer, model):
        if not hasattr(self, "average"):
            self.average = [it.detach().clone() for it in model.parameters()]

    def on_train_batch_end(self, trainer, model, *_):
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)

    def on_validation_start(self, trainer, model):
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            kept = parameter.detach().clone()
            parameter.data.copy_(average)
            average.copy_(kept)

    on_validation_end = on_validation_start

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, saved):
        self.average = saved["average"]


WATCHED = (callbacks.EarlyStopping, Average, callbacks.WeightAveraging)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(56)[trainee.rank :: 2])


class StatefulStream(IterableDataset):
    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for sample in samples(56)[trainee.rank :: 2][self.place :]:
            self.place += 1
            yield sample

    def state_dict(self):
        return {"place": self.place, "rank": trainee.rank}

    def load_state_dict(self, saved):
        assert saved["rank"] == trainee.rank
        self.place = self.start = saved["place"]


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return {
            "stock": lambda: DataLoader(samples(56), 4, shuffle=True),
            "workers": lambda: DataLoader(samples(56), 4, shuffle=True, num_workers=1),
            "stream": lambda: DataLoader(Stream(), 4),
            "stateful stream": lambda: StatefulDataLoader(StatefulStream(), 4),
            "instep": lambda: instep.DataLoader(samples(56), 4, shuffle=True),
        }[trainee.get("data", "stock")]()

    def val_dataloader(self):
        return DataLoader(samples(24), 4)


def main():
    torch.manual_seed(0)
    chosen = [
        callbacks.EarlyStopping("error", patience=trainee.get("patience", 99), min_delta=99),
        callbacks.ModelCheckpoint(trainee.out / "own", save_top_k=-1),
    ]
    if average := trainee.get("average"):
        chosen.append(Average() if average == "unknown" else callbacks.EMAWeightAveraging(decay=0.9))
    if (resilient := trainee.get("resilient", {})) is not None:
        chosen.append(Resilient(**resilient))
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", 2))
    defaults = {
        "devices": per_host,
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        "strategy": "ddp",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
    }
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=chosen,
        logger=False,
        enable_model_summary=False,
        **defaults | trainee.get("trainer", {}),
    )
    model = TwoOptimizers() if trainee.get("two optimizers") else Model(trainee.get("width", 8))
    trainer.fit(model, Data(), ckpt_path=trainee.get("ckpt_path"))


if __name__ == "__main__":
    trainee.run(main)
