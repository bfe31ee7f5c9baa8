"""What a kill every 15 s costs one job under instep, under torchrun with checkpoints, and with torchft.

The machine's speed drifts by more than the loss that is looked for. So there is no separate undisturbed run:
each kill is set against the calm seconds that follow it in the same run.
"""

import importlib.util
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import kills_log
from commands import BenchError, output_of
from kills_contenders import Contender, Instep, Torchft, Torchrun
from kills_log import RANKS, Cost, Kill, Step
from report import UnderKills, Unmeasured

PERIOD = 15.0
TITLE = f"A SIGKILL every {PERIOD:g} s, two ranks"
_TARGET = 0.95
_PATIENCE = 120


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _await_settled(contender: Contender, kill: Kill | None) -> list[Step]:
    deadline = time.monotonic() + _PATIENCE
    while kills_log.settled_at(steps := kills_log.read(contender.folder), kill) is None:
        contender.check()
        if time.monotonic() > deadline:
            raise BenchError(f"{contender.last_output()}\nthe ranks did not train together in {_PATIENCE} s")
        time.sleep(0.25)
    return steps


def _kill(contender: Contender, rank: int, steps: list[Step]) -> Kill:
    pid = next(step.pid for step in reversed(steps) if step.rank == rank)
    contender.check()
    kill = Kill(time.monotonic(), rank, pid)
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        raise BenchError(f"{contender.last_output()}\nrank {rank} ended before it was killed") from None
    contender.after_kill(rank)
    return kill


def _run(kind: type[Contender], count: int, period: float) -> list[Cost]:
    """Kills the ranks in turn. A period's last third is calm, so a slow recovery puts the next kill off."""
    calm_seconds = period / 3
    kills, ends = [], []
    with tempfile.TemporaryDirectory() as folder:
        contender = kind(Path(folder))
        try:
            contender.start()
            steps = _await_settled(contender, None)
            time.sleep(period)
            for index in range(count):
                kills.append(kill := _kill(contender, (index + 1) % RANKS, steps))
                # Reading the log takes a core from the ranks, so it waits until they should have recovered.
                _sleep_until(kill.time + period / 2)
                steps = _await_settled(contender, kill)
                ends.append(max(kill.time + period, time.monotonic() + calm_seconds))
                _sleep_until(ends[-1])
            contender.check()
        finally:
            contender.stop()
        steps = kills_log.read(contender.folder)
    return [kills_log.cost(steps, kill, end, calm_seconds) for kill, end in zip(kills, ends, strict=True)]


def measure(periods: int, *, smoke: bool) -> list[UnderKills | Unmeasured]:
    """A kill starts each period but the first."""

    def row(what: str, kind: type[Contender], target: float | None = None) -> UnderKills:
        print(f"kills: {what}", file=sys.stderr, flush=True)
        costs = _run(kind, max(1, periods - 1), 1 if smoke else PERIOD)
        return UnderKills(
            what,
            PERIOD,
            calm_rates=[cost.calm_rate for cost in costs],
            counted_shares=[cost.counted_share for cost in costs],
            seconds_lost=[cost.seconds_lost for cost in costs],
            steps_lost=[cost.steps_lost for cost in costs],
            target=target,
        )

    def torchft_row() -> UnderKills | Unmeasured:
        if importlib.util.find_spec("torchft") is None:
            return Unmeasured("torchft", "it is not installed; `make bench` tries to install it")
        try:
            return row("torchft", Torchft)
        except BenchError as error:
            print(f"kills: {error}", file=sys.stderr)
            return Unmeasured("torchft", str(error).splitlines()[-1])

    output_of([sys.executable, "-m", "instep", "build"])
    return [row("instep.Job", Instep, _TARGET), row("torchrun with checkpoints", Torchrun), torchft_row()]
