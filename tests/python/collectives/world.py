"""What a case knows about its job, and how it reports a fault."""

import contextlib
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from .values import bytes_of

PATIENCE_SECONDS = 20


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.001)


@dataclass
class World:
    """A failed expectation is noted and the case goes on, so that the ranks stay in step."""

    rank: int
    size: int
    transport: str
    signal_prefix: str
    faults: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> range:
        return range(self.size)

    def expect(self, condition, message: str) -> None:
        if not condition:
            frames = [f for f in traceback.extract_stack() if Path(f.filename).parent.name == "cases"]
            place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}: " if frames else ""
            self.faults.append(place + message)

    def expect_equal(self, actual, expected, what="result") -> None:
        """Tensors must have the same bits."""
        if not isinstance(expected, torch.Tensor):
            self.expect(actual == expected, f"{what}: got {actual!r:.200}, expected {expected!r:.200}")
        elif self._expect_alike(actual, expected, what):
            got, wanted = bytes_of(actual), bytes_of(expected)
            if not torch.equal(got, wanted):
                self._note_wrong((got != wanted).any(dim=1), actual, expected, what)

    def expect_close(self, actual, expected, what="result", tolerance=1e-5) -> None:
        if self._expect_alike(actual, expected, what):
            within = (actual.detach() - expected.detach()).abs() <= tolerance
            if not within.all():
                self._note_wrong(~within.flatten(), actual, expected, what)

    @contextlib.contextmanager
    def expect_refusal(self, pattern: str):
        try:
            yield
        except (RuntimeError, ValueError) as error:
            # A verdict would end the job; a refusal concerns only the call.
            if isinstance(error, dist.DistBackendError):
                raise
            self.expect(re.search(pattern, str(error), re.IGNORECASE), f"no {pattern!r} in: {error}")
        else:
            self.expect(False, f"the call was accepted; expected an error with {pattern!r}")

    def expect_group_works(self, group=None) -> None:
        total = torch.tensor([self.rank + 1])
        dist.all_reduce(total, group=group)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.expect_equal(total.item(), sum(rank + 1 for rank in members), "sum of ranks")

    # Signals are files, so that they order the ranks without the transport under test.
    def signal(self, name: str) -> None:
        Path(self.signal_prefix + name).touch()

    def signalled(self, name: str) -> bool:
        return Path(self.signal_prefix + name).exists()

    def await_signal(self, name: str) -> None:
        wait_until(lambda: self.signalled(name), f"the signal {name!r}")

    def _expect_alike(self, actual, expected, what) -> bool:
        got, wanted = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (actual, expected))
        self.expect(got == wanted, f"{what}: got {got}, expected {wanted}")
        return got == wanted

    def _note_wrong(self, wrong, actual, expected, what) -> None:
        first = int(wrong.nonzero()[0])
        got, wanted = (tensor.detach().flatten()[first].item() for tensor in (actual, expected))
        self.expect(
            False,
            f"{what}: {int(wrong.sum())} of {len(wrong)} elements differ; "
            f"element {first} is {got}, expected {wanted}",
        )
