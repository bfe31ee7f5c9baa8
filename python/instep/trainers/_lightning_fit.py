"""Follows one `trainer.fit`, and leads a restarted one to the end of its last finished step."""

import copy
import signal
import threading
import warnings
from typing import Any

import lightning
import torch
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.nn.parallel import DistributedDataParallel

from instep._core import Refused
from instep.resuming import _donor
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Settings
from instep.trainers import _lightning_logs, _lightning_state
from instep.trainers._custody import refusal_of_shards
from instep.trainers._lightning_data import Data
from instep.trainers._steps import Steps
from instep.trainers._wrapping import Stock, Wrappers

_DDP_FLAGS = ("require_forward_param_sync", "require_backward_grad_sync")


class Fit:
    name = "lightning"
    steps: Steps  # from the moment at which Lightning reads its checkpoint

    def __init__(self, trainer: Any, settings: Settings, undo: bool | None) -> None:
        strategy = trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
            strategy, DDPStrategy | SingleDeviceStrategy
        ):
            raise refusal_of_shards(type(strategy).__name__)
        self._trainer, self._settings, self._undo = trainer, settings, undo
        self._large: set[str] = set()  # the callbacks whose state a donor gives
        self._data: Data | None = None
        self._replays = False
        self._wrappers = Wrappers(f"Lightning {lightning.__version__}")
        self._wrappers.around(trainer._checkpoint_connector, "resume_start", self._read_checkpoint)

    def shared_state(self) -> dict[str, Any]:
        assert self._data is not None
        # Under manual optimization DDP shares its buffers only at times.
        flags = {name: getattr(self._ddp, name) for name in _DDP_FLAGS if self._ddp is not None}
        return _lightning_state.at_point(self._trainer, self._large) | {
            "taken": self._data.taken,
            "ddp": flags,
        }

    def own_state(self) -> dict[str, Any]:
        assert self._data is not None
        return {"loaders": self._data.states(), "logged": _lightning_logs.saved(self._trainer)}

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
        steps.begin(trainer.lightning_module, trainer.optimizers)
        wrappers.callback(steps.close)
        steps.swaps_weights |= any(map(_averages_weights, trainer.callbacks))
        if self._undo is None:
            self._undo = len(trainer.optimizers) > 1 or any(
                isinstance(it, torch.optim.LBFGS) for it in trainer.optimizers
            )
        wrappers.after(trainer.precision_plugin, "_after_closure", self._before_update)
        for optimizer in trainer.optimizers:
            wrappers.enter_context(optimizer.register_step_pre_hook(self._before_bare_update))
        wrappers.around(epoch_loop, "reset", self._reset)
        wrappers.around(epoch_loop, "advance", self._advance)
        wrappers.before(epoch_loop, "on_advance_end", steps.resume_point)
        wrappers.around(epoch_loop.val_loop, "run", self._validate)
        wrappers.before(fit_loop, "on_run_end", steps.finish)
        self._take_over_ending()

    def close(self) -> None:
        self._wrappers.close()

    def _read_checkpoint(self, stock: Stock, /, *args: Any, **kwargs: Any) -> None:
        """What the job has reached since is later than any `ckpt_path`."""
        trainer, found = self._trainer, None
        if self._data is None:  # a Tuner comes here again
            self.steps = Steps(self, trainer.lightning_module, self._settings)
            self._data = Data(trainer, self.steps, self._wrappers)
            self._on_sigterm = signal.getsignal(signal.SIGTERM)
            found = self.steps.take_found()
        if found is None:
            stock(*args, **kwargs)
            return
        self._replays = True
        loaded = _lightning_state.to_load(found, trainer.max_steps)
        trainer._checkpoint_connector._loaded_checkpoint = _pl_migrate_checkpoint(loaded)

    def _take_over_ending(self) -> None:
        # Lightning's handler makes a collective wherever the signal finds the rank, and saves nothing.
        if callable(self._on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
        for thread in threading.enumerate() if _donor.supervisor() else ():
            # It would kill the donor. The supervisor ends the ranks, once it has the state.
            if type(thread).__name__ == "_ChildProcessObserver":
                vars(thread)["_terminate_all"] = lambda: None

    def _before_update(self) -> None:
        self.steps.before_update(undo=bool(self._undo))

    def _before_bare_update(self, _optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Manual optimization may pass Lightning's wrapper by, which always gives a closure."""
        if kwargs.get("closure") is None:
            self._before_update()

    def _reset(self, stock: Stock) -> None:
        with warnings.catch_warnings():
            if self._replays:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            stock()

    def _advance(self, stock: Stock, /, *args: Any) -> None:
        assert self._data is not None
        if self._replays:
            self._replays = False
            self._stand_after_step(self._data)
        else:
            self._data.before_batch()
            stock(*args)

    def _stand_after_step(self, data: Data) -> None:
        """In place of a batch, so that Lightning goes on as if it had just trained the last one."""
        trainer, steps = self._trainer, self.steps
        fit_loop = trainer.fit_loop
        fit_loop.load_state_dict(copy.deepcopy(steps.shared["fit_loop"]))
        # A loop that knows of the restart would leave out the validation, and a scheduler's step.
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        for name, value in steps.shared["trainer"].items():
            setattr(trainer, name, value)
        if self._ddp is not None:
            vars(self._ddp).update(steps.shared["ddp"])
        try:
            data.reopen()
        except StopIteration:  # Lightning would take it for the epoch's end
            raise RuntimeError("the training data ended before the place that it had reached") from None
        steps.restore_own()
        _lightning_logs.load(trainer, steps.own["logged"])

    def _validate(self, stock: Stock) -> Any:
        with self.steps.evaluating():
            return stock()


def _averages_weights(callback: object) -> bool:
    """By name, since older versions lack the class."""
    return any(kind.__name__ == "WeightAveraging" for kind in type(callback).__mro__)
