"""Writes this rank's part of each checkpoint. Rank 0 commits it once it has word of every part."""

import hashlib
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from instep._core import JobCall
from instep.job._team import Link
from instep.resuming import _plain
from instep.resuming._checkpoint import SHARDED_FORMAT, Checkpoint
from instep.resuming._saver import Saver, reason_for
from instep.resuming.sharded import _dcp, _folder
from instep.resuming.sharded._folder import Checksums, ShardedFolder
from instep.resuming.sharded._layouts import Layout
from instep.resuming.sharded._mailbox import Absent, Mailbox
from instep.resuming.sharded._share import Share
from instep.resuming.sharded._store_mailbox import StoreMailbox


@dataclass
class Receipt:
    """For one rank's part."""

    step: int
    error: str = ""
    layouts: dict[str, Layout] = field(default_factory=dict)
    own_states: dict[str, dict[int, Any]] = field(default_factory=dict)
    written: _dcp.Written | None = None
    files: Checksums = field(default_factory=dict)


class Save:
    """One checkpoint, as this rank sees it."""

    def __init__(self, step: int, share: Share, pieces: _dcp.Pieces, name: str | None) -> None:
        self.pieces, self.name = pieces, name
        self.entries = list(share.outlines)
        self.receipt = Receipt(step, layouts=share.layouts, own_states=share.own_states)
        self.record: Checkpoint | None = None  # on rank 0, all but the shards
        self.on_commit: Callable[[], None] = lambda: None


class ShardSaver(Saver):
    """All ranks make one together, and write the same checkpoints in the same order."""

    folder: ShardedFolder
    needs_all_ranks = True

    def __init__(self, folder: ShardedFolder, every: float, link: Link) -> None:
        super().__init__(folder, every)
        self._rank = link.rank
        self._mailbox = StoreMailbox(link) if link.spans_hosts else Mailbox(link)
        self._seed = link.team.exchange(JobCall.START, os.urandom(8))[0]
        self._number = 0
        self._idle = threading.Event()
        self._idle.set()

    @property
    def seconds_to_go(self) -> float:
        return self._due_at - time.monotonic()

    def wait(self) -> None:
        """Also for one that the main thread writes."""
        self._idle.wait()

    def begin(self) -> None:
        """Rank 0 will wait for this rank's part, so `start_part` or `write_part` must follow."""
        self._number += 1
        self._due_at = time.monotonic() + self._every
        self._mailbox.begin(self._number)

    def await_beginning(self, seconds: float) -> None:
        self._mailbox.await_beginning(self._number, seconds)

    def start_part(self, save: Save) -> None:
        """Returns once it has a copy. With no memory for one, it returns once the part is written."""
        self._idle.clear()
        try:
            save.record = _plain.copied_to_cpu(save.record)
            save.receipt.own_states = _plain.copied_to_cpu(save.receipt.own_states)
            save.pieces.copy_to_cpu()
            self._in_background(self.write_part, save)
        except (MemoryError, RuntimeError):
            self.write_part(save)
        except BaseException:
            self._mailbox.post(self._number, pickle.dumps(Receipt(save.receipt.step, "it was interrupted")))
            self._idle.set()
            raise

    def write_part(self, save: Save) -> bool:
        """Returns whether this rank has committed the checkpoint."""
        self._idle.clear()
        suffix = f".{hashlib.sha256(b'%b %d' % (self._seed, self._number)).hexdigest()[:8]}.dcp"
        try:
            self._write_pieces(save, suffix)
            return self._rank == 0 and self._commit(save, suffix)
        finally:
            self._idle.set()

    def _write_pieces(self, save: Save, suffix: str) -> None:
        receipt, folder = save.receipt, self.folder.unfinished(suffix)
        message = pickle.dumps(Receipt(receipt.step, "it was interrupted"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            receipt.written = save.pieces.write(folder, self._rank)
            receipt.files = _folder.secure(folder, {it.name for it in folder.glob(f"__{self._rank}_*")})
            message = pickle.dumps(receipt)
        except Exception as error:
            message = pickle.dumps(Receipt(receipt.step, reason_for(error)))
        finally:
            self._mailbox.post(self._number, message)

    def _commit(self, save: Save, suffix: str) -> bool:
        folder = self.folder.unfinished(suffix)
        try:
            receipts: list[Receipt] = list(map(pickle.loads, self._mailbox.collect(self._number)))
            record = _completed(save, receipts)
            _dcp.finish(folder, [it.written for it in receipts if it.written])
            record["shards"]["files"] |= _folder.secure(folder, {".metadata"})
            record["shards"]["suffix"] = suffix
            if committed := self.write(record, save.name):
                save.on_commit()
            return committed
        except Exception as error:
            self.tell_failure(save.receipt.step, error)
            return False
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _completed(save: Save, receipts: list[Receipt]) -> Checkpoint:
    for rank, receipt in enumerate(receipts):
        if receipt.error:
            raise Absent(f"rank {rank} could not write its part: {receipt.error}")
        if receipt.step != save.receipt.step:
            raise Absent(f"rank {rank} is at step {receipt.step}")
    if save.record is None:
        raise Absent("the ranks are not at one resume point")
    for name in save.receipt.own_states:
        states = {number: it for receipt in receipts for number, it in receipt.own_states[name].items()}
        save.record["state"][name]["state"] = dict(sorted(states.items()))
    shards = {
        "entries": save.entries,
        "tensors": {key: it for receipt in reversed(receipts) for key, it in receipt.layouts.items()},
        "files": {name: it for receipt in receipts for name, it in receipt.files.items()},
    }
    return save.record | {"format": max(save.record["format"], SHARDED_FORMAT), "shards": shards}
