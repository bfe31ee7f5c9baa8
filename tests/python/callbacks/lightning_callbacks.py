"""Callbacks of the kinds that users have beside Resilient."""

import lightning
import torch
from lightning.pytorch import callbacks


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.network[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.network[0], optimizer)


class Odd(lightning.Callback):
    def state_dict(self):
        return {"seen": range(3)}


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


class Tally(lightning.Callback):
    """It has no state until training starts."""

    def on_train_start(self, trainer, model):
        self.sum = torch.zeros(())

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.sum += trainer.global_step

    def state_dict(self):
        return {"sum": self.sum}

    def load_state_dict(self, saved):
        self.sum = saved["sum"]


class Moved(lightning.Callback):
    """As one that moves what it has loaded to the device."""

    is_moved = False

    def on_fit_start(self, *_):
        self.is_moved = True

    def on_train_batch_start(self, *_):
        assert self.is_moved

    def state_dict(self):
        return {"table": torch.ones(2)}

    def load_state_dict(self, saved):
        self.is_moved = False


OTHERS = {
    "tally": Tally,
    "moved": Moved,
    "thaw": Thaw,
    "odd": Odd,
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3),
    "rate finder": lambda: callbacks.LearningRateFinder(num_training_steps=3, update_attr=False),
}
