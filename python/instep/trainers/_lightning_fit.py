"""Follows one `trainer.fit`, and leads a restarted one to the end of its last finished step."""

import copy
import signal
import threading
import warnings
from typing import Any

import lightning
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.nn.parallel import DistributedDataParallel

from instep._core import Refused
from instep.job import _random
from instep.rank._torch import SYNC_FLAGS
from instep.resuming import _donor, _plain
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Settings
from instep.trainers import _lightning_state
from instep.trainers._custody import refusal_of_shards
from instep.trainers._lightning_data import Data
from instep.trainers._lightning_logs import Logs
from instep.trainers._lightning_saving import Saving
from instep.trainers._lightning_undoing import Loaded
from instep.trainers._steps import Steps
from instep.trainers._wrapping import Stock, Wrappers

_FINDERS = (BatchSizeFinder, LearningRateFinder)


class Fit:
    name = "lightning"
    steps: Steps  # from the moment at which Lightning reads its checkpoint
    _data: Data
    _found: Checkpoint | None = None  # until the loop stands where it stood
    _loaded: Loaded | None = None  # likewise
    _epoch_start: dict[str, Any] | None = None  # the random state before `on_train_epoch_start`
    _epoch_facts: dict[str, Any] | None = None  # what else that hook may read, and steps change
    _expects_update = False  # a start hook may call `step` only to warm the optimizer up

    def __init__(self, trainer: Any, settings: Settings, undo: bool | None) -> None:
        strategy = trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
            strategy, DDPStrategy | SingleDeviceStrategy
        ):
            raise refusal_of_shards(type(strategy).__name__)
        if finder := next((it for it in trainer.callbacks if isinstance(it, _FINDERS)), None):
            raise Refused(
                f"a {type(finder).__name__} among the callbacks would discard what Resilient restores. "
                "Use a Tuner before trainer.fit"
            )
        self._trainer, self._settings, self._undo = trainer, settings, undo
        self._large: set[str] = set()  # the callbacks whose state a donor gives
        self._wrappers = Wrappers(f"Lightning {lightning.__version__}")
        self._saving = Saving(trainer, self._wrappers)
        self._wrappers.around(trainer._checkpoint_connector, "resume_start", self._read_checkpoint)

    def shared_state(self) -> dict[str, Any]:
        # Under manual optimization DDP shares its buffers only at times.
        flags = {name: getattr(self._ddp, name) for name in SYNC_FLAGS if self._ddp is not None}
        return _lightning_state.at_point(self._trainer, self._large) | {
            **self._data.shared_state(),
            "length": self._trainer.num_training_batches,
            "ddp": flags,
            "saving": self._saving.saved(),
        }

    def own_state(self) -> dict[str, Any]:
        return {
            "loaders": self._data.states(),
            "logged": self._logs.saved(),
            "epoch_start": self._epoch_start,
            "epoch_facts": self._epoch_facts,
        }

    def large_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _lightning_state.whole(self._trainer, checkpoint)

    def begin(self) -> None:
        trainer, wrappers, steps = self._trainer, self._wrappers, self.steps
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        if getattr(trainer.strategy, "_model_averager", None) is not None:
            raise refusal_of_shards("post-local SGD")
        if isinstance(fit_loop._data_fetcher, _DataLoaderIterDataFetcher):
            raise Refused("Resilient cannot follow the data of a training_step that takes dataloader_iter")
        self._ddp = trainer.model if isinstance(trainer.model, DistributedDataParallel) else None
        self._logs = Logs(trainer)
        steps.begin(trainer.lightning_module, trainer.optimizers)
        wrappers.callback(steps.close)
        steps.swaps_weights |= any(map(_averages_weights, trainer.callbacks))
        is_manual = not trainer.lightning_module.automatic_optimization
        if self._undo is None:
            self._undo = is_manual or any(isinstance(it, torch.optim.LBFGS) for it in trainer.optimizers)
        wrappers.after(trainer.precision_plugin, "_after_closure", self._before_update)
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # a wrapper such as Lookahead takes no hooks
                wrappers.enter_context(optimizer.register_step_pre_hook(self._before_bare_update))
        wrappers.around(epoch_loop, "reset", self._reset)
        wrappers.around(epoch_loop, "advance", self._advance)
        wrappers.before(epoch_loop, "on_advance_end", self._resume_point)
        wrappers.around(epoch_loop.val_loop, "run", self._validate)
        wrappers.before(fit_loop, "on_run_end", steps.finish)
        self._take_over_ending()

    def start_epoch(self) -> None:
        self._epoch_start = _random.as_plain(_random.capture(self.steps.device))
        self._epoch_facts = {
            "steps": [it.completed for it in self._step_counts()],
            "metrics": _plain.copied_to_cpu(dict(self._trainer._logger_connector._callback_metrics)),
        }

    def end_batch(self) -> None:
        if self.steps.update_began:
            self._saving.before_hooks()
            self.steps.after_update()

    def close(self) -> None:
        self._wrappers.close()

    def _read_checkpoint(self, stock: Stock, path: Any = None, /, *args: Any, **kwargs: Any) -> None:
        """What the job has reached since is later than any `ckpt_path`."""
        trainer = self._trainer
        if hasattr(self, "steps"):  # a callback is loading one of its own
            stock(path, *args, **kwargs)
            return
        self.steps = Steps(self, trainer.lightning_module, self._settings)
        self._data = Data(trainer, self.steps, self._wrappers)
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._found, self._users_path = self.steps.take_found(), path
        if not self._found:
            stock(path, *args, **kwargs)
            return
        if trainer.precision == "64-true":  # Lightning would round the weights first, and convert them then
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        trainer._checkpoint_connector._loaded_checkpoint = self._to_load(self._found)
        self._wrappers.after(trainer._checkpoint_connector, "restore_callbacks", self._note_loaded)

    def _note_loaded(self) -> None:
        if self._found and not self._loaded:
            self._loaded = Loaded(self._trainer)

    def _to_load(self, found: Checkpoint) -> Any:
        loaded = _lightning_state.to_load(found, self._trainer.max_steps)
        self._saving.claim(loaded["callbacks"])
        return _pl_migrate_checkpoint(loaded)

    def _take_over_ending(self) -> None:
        # Lightning's handler makes a collective wherever the signal finds the rank, and saves nothing.
        if callable(self._on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
        for thread in threading.enumerate() if _donor.supervisor() else ():
            # It would kill the donor. The supervisor ends the ranks, once it has the state.
            if type(thread).__name__ == "_ChildProcessObserver":
                vars(thread)["_terminate_all"] = lambda: None

    def _before_update(self) -> None:
        if self._expects_update:
            self.steps.before_update(undo=bool(self._undo))

    def _before_bare_update(self, _optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module may pass Lightning's wrapper by. A closure has the backward pass, so it comes first."""
        if not self._expects_update:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before_update()
            return None

        def then_agree(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._before_update()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": then_agree}
        return (args[0], then_agree, *args[2:]), kwargs

    def _reset(self, stock: Stock) -> None:
        with warnings.catch_warnings():
            if self._found:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
                # After an earlier `fit`, Lightning would take an epoch's last validation for done.
                self._trainer.fit_loop.epoch_loop.val_loop._has_run = False
            stock()

    def _advance(self, stock: Stock, /, *args: Any) -> None:
        """A restart's first does not train, and Lightning goes on as if it had just done the last step."""
        if found := self._found:
            self._found = None
            self._start_epoch_again(found)
            self._stand_after_step()
        else:
            self._data.before_batch()
            self._expects_update = True
            try:
                stock(*args)
            finally:
                self._expects_update = not self._trainer.lightning_module.automatic_optimization

    def _start_epoch_again(self, found: Checkpoint) -> None:
        """The hooks set up what no checkpoint has. What they do to the rest is undone."""
        trainer, loaded, self._loaded = self._trainer, self._loaded, None
        assert loaded is not None
        trainer._checkpoint_connector._ckpt_path = self._users_path  # no ModelCheckpoint removes that file
        if random := self.steps.own.get("epoch_start"):
            _random.restore(_random.from_plain(random), self.steps.device)
        if facts := self.steps.own.get("epoch_facts"):
            for count, completed in zip(self._step_counts(), facts["steps"], strict=True):
                count.completed = completed
            metrics = move_data_to_device(facts["metrics"], trainer.strategy.root_device)
            trainer._logger_connector._callback_metrics.update(metrics)
        call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        loaded.put_back(found, lambda: self._to_load(found))

    def _step_counts(self) -> list[Any]:
        """One of them is `global_step`."""
        loop = self._trainer.fit_loop.epoch_loop
        automatic = loop.automatic_optimization.optim_progress.optimizer.step
        return [automatic.total, loop.manual_optimization.optim_step_progress.total]

    def _stand_after_step(self) -> None:
        trainer, steps, then = self._trainer, self.steps, self.steps.shared
        fit_loop = trainer.fit_loop
        fit_loop.load_state_dict(copy.deepcopy(then["fit_loop"]))
        # A loop that knows of the restart would leave out the validation, and a scheduler's step.
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        for name, value in then["trainer"].items():
            setattr(trainer, name, value)
        if self._ddp is not None:
            vars(self._ddp).update(then["ddp"])
        if then.get("length") not in (None, trainer.num_training_batches):
            steps.note_other_length()
        try:
            self._data.reopen()
        except StopIteration:  # Lightning would take it for the epoch's end
            raise RuntimeError("the training data ended before the place that it had reached") from None
        steps.restore_own()
        self._logs.load(steps.own["logged"])
        if "saving" in then:
            self._saving.load(then["saving"])

    def _resume_point(self) -> None:
        self._saving.after_hooks()
        self.steps.resume_point()

    def _validate(self, stock: Stock) -> Any:
        with self.steps.evaluating():
            return stock()


def is_tuning(trainer: Any) -> bool:
    """A Tuner's `fit` trains nothing that is kept."""
    return any(isinstance(it, _FINDERS) and it._early_exit for it in trainer.callbacks)


def _averages_weights(callback: object) -> bool:
    """By name, since older versions lack the class."""
    return any(kind.__name__ == "WeightAveraging" for kind in type(callback).__mro__)
