"""PyTorch's distributed tests as one class, whose ranks are forked and say which transport they have."""

import inspect
import multiprocessing
import os
import unittest
from pathlib import Path
from types import FunctionType

from processes import die_with_parent
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    notes: Path  # a folder in which each rank leaves the name of its transport

    def setUp(self) -> None:
        super().setUp()
        # A spawned rank would spend ten seconds on imports.
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *args: object, **options: object) -> None:
        die_with_parent()
        super()._run(*args, **options)

    def run_test(self, *args: object) -> None:
        """Runs in each rank, once the default group exists."""
        ours = "memfd:instep-group" in Path("/proc/self/maps").read_text()
        (self.notes / str(self.rank)).write_text("instep" if ours else "gloo")
        super().run_test(*args)

    def _check_return_codes(self, *args: object) -> None:
        super()._check_return_codes(*args)
        # PyTorch overlooks a crash in any rank but the first.
        statuses = [process.exitcode for process in self.processes]
        if any(statuses):
            self.fail(f"the ranks ended with statuses {statuses}")


def names() -> list[str]:
    return list(unittest.defaultTestLoader.getTestCaseNames(Suite))


def reason_to_skip(name: str) -> str | None:
    """Why the test would be skipped, where that is known without starting ranks."""
    test = getattr(Suite, name)
    if getattr(test, "__unittest_skip__", False):
        return test.__unittest_skip_why__ or "skipped"
    if _needs_gpu(inspect.unwrap(test, stop=_needs_gpu)):
        return "needs a GPU"
    return getattr(test, "_skipped_reason", None)


def _needs_gpu(wrapper: FunctionType) -> bool:
    return wrapper.__code__.co_qualname.startswith("skip_if_no_gpu.")


def run(name: str, scratch: Path) -> tuple[str, str, list[str]]:
    """Returns the status, its reason, and the transport of each rank."""
    Suite.notes = scratch / "transports"
    Suite.notes.mkdir()
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    notes = (Suite.notes / str(rank) for rank in range(int(os.environ["WORLD_SIZE"])))
    transports = [note.read_text() if note.exists() else "none" for note in notes]
    if problems := result.errors + result.failures:
        return "failed", problems[0][1], transports
    if result.skipped:
        return "skipped", result.skipped[0][1], transports
    return "passed" if result.wasSuccessful() and result.testsRun else "failed", "", transports
