"""Follows one `trainer.train`, and leads a restarted one to the end of its last finished step."""

import shutil
import time
from typing import Any

import transformers

from instep._core import Refused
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
    _steps_per_epoch = 1
    _resumes_in_epoch = False
    _looked_for_swap = False

    def __init__(self, trainer: Any, settings: Settings) -> None:
        for flag, kind in _SHARDING.items():
            if getattr(trainer, flag, False):
                raise refusal_of_shards(kind)
        if trainer.args.auto_find_batch_size:
            raise Refused("Resilient cannot follow auto_find_batch_size, which counts steps from 0 again")
        self._trainer = trainer
        self._wrappers = wrappers = Wrappers(f"Transformers {transformers.__version__}")
        wrappers.around(trainer, "_inner_training_loop", self._train)
        wrappers.around(trainer, "_run_epoch", self._run_epoch)
        wrappers.around(trainer, "_evaluate", self._evaluate)
        self._steps = steps = Steps(self, trainer.model, settings)
        # Before `load_best_model_at_end` changes the weights.
        wrappers.before(trainer, "_finalize_training", steps.finish)
        # A callback's own place among the others could not give the first and the last word.
        handler = trainer.callback_handler
        wrappers.around(handler, "on_train_begin", self._begin)
        wrappers.after(handler, "on_pre_optimizer_step", steps.before_update)
        wrappers.around(handler, "on_step_end", self._end_step)
        wrappers.after(handler, "on_prediction_step", self._look_for_swap)
        if found := steps.take_found():
            self.folder = _transformers_state.unpack(found, trainer.model, steps)

    def shared_state(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "steps_per_epoch": self._steps_per_epoch}
        return _transformers_state.at_point(self._trainer) | place

    def own_state(self) -> dict[str, Any]:
        trainer = self._trainer
        generators = generators_of([trainer.callback_handler.train_dataloader])
        return {"loss": trainer._tr_loss, "flos": trainer.current_flos, "generators": generators}

    def large_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _transformers_state.large_parts(self._trainer, checkpoint)

    def _train(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        self._ignored_keys = kwargs["ignore_keys_for_eval"]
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

    def _begin(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        trainer, steps = self._trainer, self._steps
        trainer.control = stock(*args, **kwargs)
        steps.begin(trainer.model, [_transformers_state.bare_optimizer(trainer)])
        # Schedule-free optimizers swap their average in.
        steps.swaps_weights |= hasattr(_transformers_state.bare_optimizer(trainer), "eval")
        if steps.resumed:
            self._finish_last_step()
        return trainer.control

    def _finish_last_step(self) -> None:
        """The Trainer would go on with the next step, and leave out this one's evaluation and checkpoint."""
        trainer, steps, then = self._trainer, self._steps, self._steps.shared
        _transformers_state.load_the_rest(trainer, then)
        self._epoch, self._steps_per_epoch = then["epoch"], then["steps_per_epoch"]
        steps.restore_own()
        trainer._tr_loss.copy_(steps.own["loss"])
        trainer.current_flos = steps.own["flos"]
        set_generators([trainer.callback_handler.train_dataloader], steps.own["generators"])
        self._wrappers.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
        trainer.args.eval_on_start = False
        steps.resume_point()
        self._log_save_evaluate()
        if trainer.state.global_step % self._steps_per_epoch == 0 or trainer.control.should_training_stop:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._log_save_evaluate()
        else:
            # The Trainer reads it back once it has passed over the batches that are done.
            self._resumes_in_epoch = True
            trainer._save_rng_state(self.folder)

    def _log_save_evaluate(self) -> None:
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, None, trainer.model_wrapped, None, self._epoch, self._ignored_keys, time.time()
        )

    def _run_epoch(self, stock: Stock, /, **kwargs: Any) -> None:
        steps, loaders = self._steps, [kwargs["train_dataloader"]]
        if steps.resumed and self._trainer.control.should_training_stop:
            return  # the Trainer looks at that only after a step
        self._epoch, self._steps_per_epoch = kwargs["epoch"], kwargs["num_update_steps_per_epoch"]
        if self._resumes_in_epoch:
            self._resumes_in_epoch = False
            steps.rewind(loaders)
        else:
            steps.start_pass(steps.opening_of(loaders))
        stock(**kwargs)

    def _end_step(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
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
