"""With two ranks an epoch has 7 batches, and so 4 steps where two are accumulated."""

import os

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers, plugins

from callbacks.lightning_callbacks import OTHERS, Average, Tally
from callbacks.lightning_data import Data
from callbacks.trainee import Trainee, network, noise, scaler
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
        self.log("age", float(self.global_step), sync_dist=True, batch_size=4)

    def on_train_epoch_end(self):
        trainee.at("epoch end", self.global_step)

    def configure_optimizers(self):
        optimizer = Optimizer(self.parameters(), lr=0.05)
        optimizer.trainer = self.trainer
        if trainee.get("scaler"):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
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
            scaler=trainer.precision_plugin.state_dict(),
            best=os.path.basename(trainer.checkpoint_callback.best_model_path),
            has_best=os.path.exists(trainer.checkpoint_callback.best_model_path),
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


class Manual(Model):
    """It communicates after its only update."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        step, optimizer = self.global_step, self.optimizers()
        trainee.note_batch(step, batch["index"])
        optimizer.zero_grad()
        trainee.in_backward(loss := self.loss_of(batch), step)
        self.manual_backward(loss)
        optimizer.step()
        trainee.at("after update", step)
        self.log("loss", loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Habits(Model):
    """It keeps in attributes what no checkpoint has, as many modules do."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def on_train_epoch_start(self):
        self.losses, self.factor = [], 1 + self.current_epoch + torch.rand(())
        if self.current_epoch:
            # Lightning's own checkpoints hold no metrics, so a start from `ckpt_path` has none.
            self.factor += self.global_step / 10 + float(self.trainer.callback_metrics.get("age", 0)) / 7
        if self.current_epoch == 1:
            self.network[1].eval()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.factor
        self.losses.append({"loss": loss.detach(), "on host": loss.detach().cpu()})
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("stacked", torch.stack([it["loss"] for it in self.losses]).mean(), sync_dist=True)
        assert all(it["on host"].is_cpu and it["loss"].device == self.device for it in self.losses)


class Hooks(Model):
    """Its hooks change what is saved, and what it loads."""

    heat = 1.0

    def on_train_start(self):
        self.network[0].requires_grad_(False)
        self.network[2].eval()

    def on_train_epoch_start(self):
        self.network[4].weight.data.mul_(0.9)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        for moments in self.trainer.optimizers[0].state.values():
            moments["exp_avg"].zero_()
        if self.current_epoch == 1:
            self.network.requires_grad_(True).train()
        if self.current_epoch == 2:
            self.heat /= 3

    def loss_of(self, batch):
        return super().loss_of(batch) * self.heat

    def on_save_checkpoint(self, checkpoint):
        checkpoint["heat"] = self.heat
        checkpoint["state_dict"] = {f"short.{key}": it for key, it in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        self.heat = checkpoint.pop("heat")
        self.network[4] = torch.nn.Linear(8, 1, dtype=self.dtype)
        checkpoint["state_dict"] = {key[6:]: it for key, it in checkpoint["state_dict"].items()}


class Forgetful(Model):
    """Its start resets what it has loaded, and warms the optimizer up."""

    drift = None

    def on_train_start(self):
        self.drift = None
        self.optimizers(use_pl_optimizer=not trainee.get("bare")).step()

    def loss_of(self, batch):
        return super().loss_of(batch) * (self.drift or 1)

    def on_train_batch_end(self, *_):
        self.last = self.global_step
        if self.global_step == 1:
            self.drift = 3

    def on_save_checkpoint(self, checkpoint):
        if trainee.get("saves last"):
            checkpoint["last"] = self.last
        if self.drift:
            where = checkpoint["state_dict"] if trainee.get("among weights") else checkpoint
            where["drift"] = torch.tensor(self.drift)

    def on_load_checkpoint(self, checkpoint):
        self.drift = int(checkpoint["state_dict"].pop("drift", checkpoint.get("drift")))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Student(Model):
    """Its checkpoints leave out a teacher, which it loads when it starts and then moves slowly."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(4, 1).requires_grad_(False)
        self.strict_loading = bool(trainee.get("fills gaps"))

    def on_fit_start(self):
        super().on_fit_start()
        self.teacher.weight.fill_(0.5)

    def loss_of(self, batch):
        return super().loss_of(batch) * self.teacher(batch["inputs"]).square().mean()

    def on_train_batch_end(self, _, __, batch_idx):
        if batch_idx == 1:
            self.teacher.bias.add_(0.1)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["teacher.weight"], checkpoint["state_dict"]["teacher.bias"]

    def on_load_checkpoint(self, checkpoint):
        if self.strict_loading:
            checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]


class BareStep(Model):
    """It passes Lightning's wrapper of the optimizer by, in three ways."""

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if epoch == 0:
            closure()
            optimizer.optimizer.step()
        elif epoch == 1:
            optimizer.optimizer.step(closure)
        else:
            optimizer.optimizer.step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class OneScheduler(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam([it for it in self.parameters() if it.requires_grad], lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Files(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, *args, **kwargs):
        trainee.at("saving", checkpoint.get("global_step"))
        super().save_checkpoint(checkpoint, *args, **kwargs)
        trainee.at("saved", checkpoint.get("global_step"))


WATCHED = (callbacks.EarlyStopping, Average, Tally, callbacks.WeightAveraging)
MODELS = {
    "two optimizers": TwoOptimizers,
    "manual": Manual,
    "habits": Habits,
    "hooks": Hooks,
    "forgetful": Forgetful,
    "student": Student,
    "bare step": BareStep,
    "one scheduler": OneScheduler,
}


def main():
    torch.manual_seed(0)
    own, logger = trainee.out / "own", trainee.get("logger", False)
    chosen = [
        callbacks.EarlyStopping("error", patience=trainee.get("patience", 99), min_delta=99),
        callbacks.ModelCheckpoint(None if logger else own, **trainee.get("saving", {"save_top_k": -1})),
        *(OTHERS[it]() for it in trainee.get("callbacks", ())),
    ]
    if average := trainee.get("average"):
        chosen.append(Average() if average == "unknown" else callbacks.EMAWeightAveraging(decay=0.9))
    if (resilient := trainee.get("resilient", {})) is not None:
        chosen.append(Resilient(**resilient))
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", 2))
    defaults = {
        "accelerator": "cpu",
        "devices": per_host,
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        "strategy": "ddp",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
    }
    if (strategy := trainee.get("on device")) is not None:
        from callbacks.lightning_device import trainer_options

        defaults |= trainer_options(**strategy)
    extras = [Files()]
    if trainee.get("scaler"):
        extras.append(plugins.MixedPrecision("16-mixed", "cpu", scaler()))
    trainer = lightning.Trainer(
        callbacks=chosen,
        logger=logger and loggers.CSVLogger(own),
        plugins=extras,
        enable_model_summary=False,
        **defaults | trainee.get("trainer", {}),
    )
    model = MODELS[trainee.get("model")]() if trainee.get("model") else Model(trainee.get("width", 8))
    trainer.fit(model, Data(trainee.get("data", "stock")), ckpt_path=trainee.get("ckpt_path"))
    if trainee.get("fits again"):
        trainer.fit_loop.max_epochs += 2
        trainer.fit(model, Data(trainee.get("data", "stock")))


if __name__ == "__main__":
    trainee.run(main)
