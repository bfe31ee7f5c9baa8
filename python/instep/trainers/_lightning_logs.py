"""Keeps what a module has gathered in training, since the epoch's end reads it and callbacks monitor it."""

import builtins
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torchmetrics import Metric

from instep.job._copies import size_of
from instep.job._state import SMALL_BYTES
from instep.resuming import _placement

_NAMES = ("fx", "name", "metric_attribute")
_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache")
_BYTES_AT_EPOCH_END = 16 << 20


class Logs:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._module = module = trainer.lightning_module
        self._metrics = {name: it for name, it in module.named_modules() if isinstance(it, Metric)}

    def saved(self) -> dict[str, Any]:
        metrics = {
            name: kept
            for name, it in self._metrics.items()
            if it.update_called and (kept := self._kept(it.metric_state | {"_update_count": it.update_count}))
        }
        lists = {
            name: kept
            for name, it in vars(self._module).items()
            if type(it) is list and it and (kept := self._kept({name: it}))
        }
        results = {
            key: _saved_result(it)
            for key, it in self._loop._results.items()
            if (it.is_tensor or it.meta.metric_attribute in metrics)
            and not it.has_reset
            and it.meta.sync.group is None
        }
        latest = dict(self._trainer._logger_connector._callback_metrics)
        return {"latest": latest, "gathered": results, "metrics": metrics, "lists": lists}

    def load(self, saved: dict[str, Any]) -> None:
        device, connector = self._trainer.strategy.root_device, self._trainer._logger_connector
        for name, kept in saved.get("metrics", {}).items():
            if name in self._metrics:
                vars(self._metrics[name]).update(self._as_they_were(kept))
        for name, kept in saved.get("lists", {}).items():
            if type(items := vars(self._module).get(name)) is list and not items:
                items += self._as_they_were(kept)[name]
        for key, its in saved["gathered"].items():
            if (name := its["fields"].get("metric_attribute")) is None or name in self._metrics:
                self._loop._results[key] = self._result_of(its, self._metrics.get(name)).to(device)
        connector._callback_metrics.update(move_data_to_device(saved["latest"], device))
        connector._first_loop_iter = False  # as after a batch
        connector.on_batch_end()

    def _kept(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """Lists grow with each step, so they are copied whole only in the epoch's last."""
        trainer = self._trainer
        ends = self._loop._num_ready_batches_reached() or 0 < trainer.max_steps <= trainer.global_step + 1
        most = _BYTES_AT_EPOCH_END if ends else SMALL_BYTES
        if not ends or size_of(values) > most:
            values = {name: it[-1:] if type(it) is list else it for name, it in values.items()}
        if size_of(values) > most:
            return None
        leaves = list(_leaves(values))
        if not all(type(it) in (torch.Tensor, float, int, bool, str) for it in leaves):
            return None
        on_cpu = all(getattr(it, "is_cpu", True) for it in leaves)
        return {
            "values": values,
            "on_cpu": on_cpu,
            "on_device": [] if on_cpu else _placement.places_on_device(values),
        }

    def _as_they_were(self, kept: dict[str, Any]) -> Any:
        if "on_device" in kept:
            return _placement.placed(kept["values"], kept["on_device"], self._module.device)
        return move_data_to_device(kept["values"], "cpu" if kept["on_cpu"] else self._module.device)

    def _result_of(self, saved: dict[str, Any], metric: Any) -> Any:
        reduce = getattr(builtins if saved["is_builtin"] else torch, saved["reduce"])
        meta = _Metadata(**saved["fields"], reduce_fx=reduce)
        meta.sync = _Sync(self._trainer.strategy.reduce, saved["syncs"], saved["rank_zero_only"])
        result = _ResultMetric(meta, metric is None)
        vars(result).update({"value": metric} | saved["totals"], _update_count=1)
        return result


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple):
        for item in value.items() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _saved_result(result: Any) -> dict[str, Any]:
    meta, totals = result.meta, {name: vars(result).get(name) for name in _TOTALS}
    return {
        "fields": {name: getattr(meta, name) for name in (*_NAMES, *_FLAGS)},
        "reduce": meta.reduce_fx.__name__,
        "is_builtin": meta.reduce_fx in (sum, min, max),
        "syncs": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "totals": {name: it.detach() for name, it in totals.items() if isinstance(it, torch.Tensor)},
    }
