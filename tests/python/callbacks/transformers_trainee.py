"""With two ranks an epoch has 7 batches, and so 4 steps."""

import functools
import os

import torch
import transformers

import devices
from callbacks.trainee import Trainee, network, noise, samples, scaler
from instep.transformers import Resilient

trainee = Trainee()


class Model(torch.nn.Module):
    step, factor = 0, 1

    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, index, inputs, labels):
        step = self.step
        loss = (self.network(inputs) + noise() - labels).square().mean() * self.factor
        if self.training:
            trainee.note_batch(step, index)
            trainee.in_backward(loss, step)
        trainee.at("forward" if self.training else "validation", step)
        return {"loss": loss}


class Faults(transformers.TrainerCallback):
    def on_init_end(self, *_, **__):
        trainee.seed_by_rank()

    def on_train_begin(self, args, state, *_, **__):
        Model.step = state.global_step

    def on_substep_end(self, args, state, *_, **__):
        trainee.at("second forward", state.global_step)

    def on_pre_optimizer_step(self, args, state, *_, **__):
        trainee.at("before update", state.global_step)

    def on_optimizer_step(self, args, state, *_, **__):
        trainee.at("update", state.global_step)

    def on_step_end(self, args, state, control, **__):
        Model.step = state.global_step
        trainee.at("batch end", state.global_step)
        if state.global_step == trainee.get("cuts epoch at"):
            control.should_epoch_stop = True

    def on_epoch_begin(self, *_, **__):
        self.in_epoch = True

    def on_epoch_end(self, args, state, *_, **__):
        del self.in_epoch
        trainee.at("epoch end", state.global_step)

    def on_save(self, args, state, *_, **__):
        trainee.at("saved", state.global_step)


class Curriculum(transformers.TrainerCallback):
    """What it does when an epoch begins must be done once, and with that epoch's numbers."""

    def on_train_begin(self, *_, model, **__):
        model.network[0].bias.requires_grad_(False)

    def on_epoch_begin(self, args, state, *_, model, optimizer, **__):
        model.factor = [1, 2, 3][int(state.epoch)] + state.global_step + torch.rand(())
        model.network[4].weight.data.mul_(0.9)
        optimizer.param_groups[0]["lr"] *= 0.9
        state.logging_steps += 1
        state.log_history.append({"step": state.global_step})
        if state.epoch == 1:
            model.requires_grad_(True)


class Trainer(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        trainee.at("saving", self.state.global_step)
        super()._save_optimizer_and_scheduler(folder)


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows = samples(56)
        return iter(rows[self.epoch :] + rows[: self.epoch])


KEPT = ("step", "epoch", "loss", "eval_loss", "train_loss")
DEFAULTS = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 0.05,
    "warmup_steps": 2,
    "logging_steps": 3,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "metric_for_best_model": "loss",
    "report_to": "none",
    "disable_tqdm": True,
    "remove_unused_columns": False,
}


def with_lengths(rows):
    """For `group_by_length`."""
    return [it | {"input_ids": [0] * (it["index"] % 5)} for it in rows]


def main():
    if trainee.get("on device") is not None:
        device = devices.prepare("nccl_like_gpu", int(os.environ["RANK"]))
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("nccl_like_gpu")
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    arguments = transformers.TrainingArguments(
        str(trainee.out / "own"), **DEFAULTS | trainee.get("arguments", {})
    )
    torch.manual_seed(0)
    stopping = transformers.EarlyStoppingCallback(trainee.get("patience", 99), early_stopping_threshold=99)
    resilient = None if (options := trainee.get("resilient", {})) is None else Resilient(**options)
    trainer = Trainer(
        Model(),
        arguments,
        train_dataset=Stream() if trainee.get("stream") else with_lengths(samples(56)),
        eval_dataset=with_lengths(samples(24)),
        data_collator=lambda rows: torch.utils.data.default_collate(
            [{key: row[key] for key in ("index", "inputs", "labels")} for row in rows]
        ),
        callbacks=[it for it in (resilient, Faults(), stopping) if it],
    )
    if trainee.get("curriculum"):
        trainer.add_callback(Curriculum())
    if trainee.get("scaler"):
        trainer.accelerator.scaler = scaler()  # Accelerate makes one only for a GPU
    if trainee.get("shards"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(trainer.model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    folder = resilient.checkpoint(trainer) if resilient and not trainee.get("forgets") else None
    if trainee.get("own loop"):
        trainer._run_epoch = functools.partial(Trainer._run_epoch, trainer)
    output = trainer.train(resume_from_checkpoint=folder or trainee.get("ckpt_path"))
    assert (trainee.get("on device") is None) == trainer.model.network[0].weight.is_cpu
    trainee.finish(
        weights=trainer.model.state_dict(),
        optimizer=trainer.optimizer.state_dict(),
        scheduler=trainer.lr_scheduler.state_dict(),
        history=[{key: it[key] for key in KEPT if key in it} for it in trainer.state.log_history],
        scaler=trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        stopping=stopping.state(),
        best=[trainer.state.best_metric, trainer.state.best_global_step],
        counts=[output.global_step],
    )


trainee.run(main)
