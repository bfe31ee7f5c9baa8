"""Follows one `trainer.train`, and leads a restarted one to the end of its last finished step."""

import shutil
import sys
from typing import Any

import transformers

from instep._core import Refused
from instep.job import _random
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Settings
from instep.trainers import _transformers_state
from instep.trainers._custody import refusal_of_shards
from instep.trainers._steps import Steps, generators_of, set_generators
from instep.trainers._wrapping import Stock, Wrappers

_SHARDING = {"is_fsdp_enabled": "FSDP", "is_fsdp_xla_enabled": "FSDP", "is_deepspeed_enabled": "DeepSpeed"}


class Run:
    name = "transformers"
    folder: str | None = None  # what was found, in the Trainer's format, until the Trainer has read it
    has_ended = False
    _epoch = 0
    _epoch_start: dict[str, Any]  # what `on_epoch_begin` found
    _loaded_state: dict[str, Any]  # what `on_train_begin` found after a restart
    _random_after_skip: _random.RandomState | None = None
    _steps_per_epoch = 1
    _steps_in_epoch = 0  # that are done
    _replays = False  # until the loop stands where it stood
    _runs_epochs = False
    _looked_for_swap = False

    def __init__(self, trainer: Any, settings: Settings) -> None:
        for flag, kind in _SHARDING.items():
            if getattr(trainer, flag, False):
                raise refusal_of_shards(kind)
        if trainer.args.auto_find_batch_size:
            raise Refused("Resilient cannot follow auto_find_batch_size, which counts steps from 0 again")
        if (optimizer := getattr(trainer.args.optim, "value", "")).endswith(("lomo", "_layerwise")):
            raise Refused(f"Resilient cannot follow {optimizer}, which updates during the backward pass")
        self._trainer = trainer
        self._wrappers = wrappers = Wrappers(f"Transformers {transformers.__version__}")
        wrappers.around(trainer, "_inner_training_loop", self._train)
        wrappers.around(trainer, "_init_training_state", self._find_place)
        wrappers.around(trainer, "_run_epoch", self._run_epoch)
        wrappers.around(trainer, "_evaluate", self._evaluate)
        wrappers.around(trainer, "_load_rng_state", self._load_random)
        self._steps = steps = Steps(self, trainer.model, settings)
        # Before `load_best_model_at_end` changes the weights.
        wrappers.before(trainer, "_finalize_training", steps.finish)
        # A callback's own place among the others could not give the first and the last word.
        handler = trainer.callback_handler
        wrappers.around(handler, "on_train_begin", self._begin)
        wrappers.around(handler, "on_epoch_begin", self._begin_epoch)
        wrappers.after(handler, "on_pre_optimizer_step", steps.before_update)
        wrappers.around(handler, "on_step_end", self._end_step)
        wrappers.after(handler, "on_prediction_step", self._look_for_swap)
        if found := steps.take_found():
            self.folder, self._replays = _transformers_state.unpack(found, trainer.model, steps), True

    def shared_state(self) -> dict[str, Any]:
        return _transformers_state.at_point(self._trainer) | {
            "epoch": self._epoch,
            "steps_per_epoch": self._steps_per_epoch,
            "steps_in_epoch": self._steps_in_epoch,
        }

    def own_state(self) -> dict[str, Any]:
        trainer = self._trainer
        generators = generators_of([trainer.callback_handler.train_dataloader])
        return {
            "loss": trainer._tr_loss,
            "flos": trainer.current_flos,
            "generators": generators,
            "epoch_start": self._epoch_start,
        }

    def large_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _transformers_state.large_parts(self._trainer, checkpoint)

    def _train(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with self._wrappers:
            self._wrappers.callback(self._steps.close)
            self._wrappers.callback(setattr, self, "has_ended", True)
            if self.folder and kwargs["resume_from_checkpoint"] != self.folder:
                raise Refused(
                    "this job has finished steps, so trainer.train needs "
                    "resume_from_checkpoint=resilient.checkpoint(trainer)"
                )
            result = stock(*args, **kwargs)
        self._drop_folder()
        return result

    def _find_place(self, stock: Stock, max_steps: int, per_epoch: int, epochs: int, /, *rest: Any) -> Any:
        """The epoch to begin with, and its batches that are done. The Trainer divides the step count."""
        place = stock(max_steps, per_epoch, epochs, *rest)
        self._steps_per_epoch = per_epoch
        if not self._replays:
            return place
        then, args, step = self._steps.shared, self._trainer.args, self._trainer.state.global_step
        # Data with no length has one epoch's steps for all that there are.
        is_alike = then["steps_per_epoch"] == per_epoch or epochs == sys.maxsize
        if not is_alike:
            self._steps.note_other_length()
        if is_alike and "steps_in_epoch" in then:
            self._epoch, self._steps_in_epoch = then["epoch"], then["steps_in_epoch"]
        else:
            self._epoch, self._steps_in_epoch = (step - 1) // per_epoch, (step - 1) % per_epoch + 1
        batches = 0 if args.ignore_data_skip else self._steps_in_epoch * args.gradient_accumulation_steps
        return min(self._epoch, epochs - 1), batches

    def _begin(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        trainer, steps = self._trainer, self._steps
        if self._replays:
            self._loaded_state = _transformers_state.loaded_fields(trainer.state, steps.shared)
        trainer.control = stock(*args, **kwargs)
        optimizer = _transformers_state.bare_optimizer(trainer)
        steps.begin(trainer.model, [optimizer])
        steps.swaps_weights |= hasattr(optimizer, "eval")  # schedule-free ones swap their average in
        if self._replays:
            self._wrappers.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
            trainer.args.eval_on_start = False
        return trainer.control

    def _begin_epoch(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """After a restart the hooks find what they found the first time."""
        state, steps = self._trainer.state, self._steps
        now = {"epoch": state.epoch, "global_step": state.global_step}
        start: dict[str, Any] = {"state": now, "random": _random.as_plain(_random.capture(steps.device))}
        if not self._replays:
            self._epoch_start = start
            return stock(*args, **kwargs)
        start["state"] = {"epoch": self._epoch, "global_step": state.global_step - self._steps_in_epoch}
        self._epoch_start = start = steps.own.get("epoch_start", start)
        vars(state).update(start["state"])
        _random.restore(_random.from_plain(start["random"]), steps.device)
        control = stock(*args, **kwargs)
        vars(state).update(self._loaded_state | now)
        _transformers_state.load_again(self._trainer, self.folder)
        return control

    def _run_epoch(self, stock: Stock, /, **given: Any) -> None:
        trainer, steps, loaders = self._trainer, self._steps, [given["train_dataloader"]]
        self._runs_epochs = True
        is_first = given["epoch"] == given["epochs_trained"]
        skipped = given["steps_trained_in_current_epoch"] if is_first else 0
        if self._replays:
            self._replays = False
            if not self._finish_last_step(given):
                return
            self._random_after_skip = _random.capture(steps.device)
            steps.rewind(loaders)
        else:
            if is_first and not skipped:  # as the Trainer is about to, before it shuffles
                trainer._load_rng_state(given["resume_from_checkpoint"])
            steps.start_pass(steps.opening_of(loaders))
        self._epoch = given["epoch"]
        self._steps_in_epoch = skipped // trainer.args.gradient_accumulation_steps
        stock(**given)

    def _load_random(self, stock: Stock, /, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls it once it has passed over the batches. Its own file knows only some devices."""
        random, self._random_after_skip = self._random_after_skip, None
        if random is None:
            stock(*args, **kwargs)
        else:
            _random.restore(random, self._steps.device)

    def _finish_last_step(self, given: dict[str, Any]) -> bool:
        """The Trainer would leave out its evaluation and checkpoint. Returns whether the epoch goes on."""
        trainer, steps = self._trainer, self._steps
        _transformers_state.load_the_rest(trainer, steps.shared)
        steps.restore_own()
        trainer._tr_loss.copy_(steps.own["loss"])
        trainer.current_flos = steps.own["flos"]
        set_generators([given["train_dataloader"]], steps.own["generators"])
        steps.resume_point()
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        arguments = (trainer._tr_loss, None, *(given[name] for name in names))
        trainer._maybe_log_save_evaluate(*arguments)
        stops = trainer.control.should_epoch_stop or trainer.control.should_training_stop
        if self._steps_in_epoch < self._steps_per_epoch and not stops:
            return True
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        trainer._maybe_log_save_evaluate(*arguments)
        return False

    def _end_step(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._runs_epochs and self._steps.update_began):
            raise Refused(
                f"Resilient cannot follow {type(self._trainer).__name__}, which has a loop of its own"
            )
        self._steps_in_epoch += 1
        self._steps.after_update()
        self._trainer.control = stock(*args, **kwargs)
        self._drop_folder()
        self._steps.resume_point()
        return self._trainer.control

    def _evaluate(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        self._looked_for_swap = False
        with self._steps.evaluating():
            return stock(*args, **kwargs)

    def _look_for_swap(self) -> None:
        if not self._looked_for_swap:
            self._looked_for_swap = True
            self._steps.look_for_swap()

    def _drop_folder(self) -> None:
        """All ranks have read it."""
        folder, self.folder = self.folder, None
        if folder and self._steps.link.place == 0:
            shutil.rmtree(folder, ignore_errors=True)
