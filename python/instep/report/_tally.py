"""Counts a run's skips and restarts, and the time that they have cost."""

import copy
from typing import Any

from instep.report._history import Totals
from instep.report._wording import losses

_COMMITS = "committed steps"


class Tally:
    def __init__(self, started: float) -> None:
        self.totals = Totals()
        self._summed_up = Totals()
        self._outage: tuple[str, float] | None = "start", started  # its cause, and when it began
        self._stepped_at = started
        self._counts = ""
        self._timed_steps = 0
        self._stepping = 0.0

    def note_survey(self, ranks: list[dict[str, Any]], now: float) -> None:
        stepped = [rank for rank in ranks if rank["idle"] is not None]
        if not stepped:
            return
        first = stepped[0]
        # After a restart, a Job's first backward pass is not its step 1.
        if first["counts"] == _COMMITS or self._counts != _COMMITS:
            self.totals.step, self._counts = max(rank["step"] for rank in stepped), first["counts"]
        self._stepped_at = now - min(rank["idle"] for rank in stepped)
        self._end_outage(self._stepped_at - first["steps"] * self._step_time)
        self._timed_steps += first["timed"]
        self._stepping += first["stepping"]

    def note_restart(self, now: float) -> None:
        self.totals.restarts += 1
        cause, since = self._outage or ("restart", self._stepped_at)
        if cause == "start":  # it was in vain, and another follows
            self._lose("restart", now - since)
        self._outage = cause, now if cause == "start" else since

    def note_skip(self, seconds: float) -> None:
        self.totals.skips += 1
        self._lose("skip", seconds)

    def note_lost_commits(self, steps: int) -> None:
        self._lose("redo", steps * self._step_time)

    def note_end(self, now: float, *, in_verdict: bool) -> None:
        cause, since = self._outage or ("", self._stepped_at)
        if cause == "restart" or in_verdict:
            self._lose(cause if cause == "restart" else "failure", now - since)

    def sum_up(self, now: float) -> tuple[str, dict[str, float]]:
        """What was lost since the last call, as words and as numbers."""
        self._end_outage(now)  # the Job has ended before a survey could see it step
        before, self._summed_up = self._summed_up, copy.deepcopy(self.totals)
        skips, restarts = self.totals.skips - before.skips, self.totals.restarts - before.restarts
        seconds = self.totals.seconds_lost - before.seconds_lost
        return losses(skips, restarts, seconds), {"skips": skips, "restarts": restarts, "lost": seconds}

    @property
    def _step_time(self) -> float:
        return self._stepping / max(self._timed_steps, 1)

    def _end_outage(self, at: float) -> None:
        if self._outage:
            (cause, since), self._outage = self._outage, None
            self._lose(cause, at - since)

    def _lose(self, cause: str, seconds: float) -> None:
        self.totals.lost[cause] = self.totals.lost.get(cause, 0) + max(seconds, 0)
