"""Keeps what `self.log` has gathered in training, since callbacks and schedulers monitor it."""

import builtins
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync

_FIELDS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache")


def saved(trainer: Any) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    return {
        "latest": dict(trainer._logger_connector._callback_metrics),
        "gathered": {
            key: _saved_result(it)
            for key, it in results.items()
            if it.is_tensor and not it.has_reset and it.meta.sync.group is None
        },
    }


def load(trainer: Any, logged: dict[str, Any]) -> None:
    device, connector = trainer.strategy.root_device, trainer._logger_connector
    connector._callback_metrics.update({name: it.to(device) for name, it in logged["latest"].items()})
    connector._first_loop_iter = False  # as after a batch
    for key, its in logged["gathered"].items():
        reduce = getattr(builtins if its["is_builtin"] else torch, its["reduce"])
        meta = _Metadata(**its["fields"], reduce_fx=reduce)
        meta.sync = _Sync(trainer.strategy.reduce, its["syncs"], its["rank_zero_only"])
        result = _ResultMetric(meta, True)
        vars(result).update(its["totals"], _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = result.to(device)


def _saved_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "fields": {name: getattr(meta, name) for name in _FIELDS},
        "reduce": meta.reduce_fx.__name__,
        "is_builtin": meta.reduce_fx in (sum, min, max),
        "syncs": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "totals": {name: it.detach() for name in _TOTALS if (it := vars(result).get(name)) is not None},
    }
