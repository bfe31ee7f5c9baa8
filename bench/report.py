"""Turns the launches' figures into ratios, checks them against their targets, and prints them."""

import statistics
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass


@dataclass
class Row(ABC):
    """`theirs` and `ours` have one figure for each launch; those at one index ran back to back."""

    what: str
    peer: str
    theirs: list[float]
    ours: list[float]
    target: float

    def medians(self) -> tuple[float, float]:
        return statistics.median(self.theirs), statistics.median(self.ours)

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"value": self.value(), "holds": self.holds()}

    @abstractmethod
    def value(self) -> float: ...

    @abstractmethod
    def holds(self) -> bool: ...


class Speedup(Row):
    """Seconds for one call. The target is the least ratio."""

    HEADER = ("", "against", "its time, µs", "instep, µs", "ratio", "range over launches", "target")

    def value(self) -> float:
        theirs, ours = self.medians()
        return theirs / ours

    def holds(self) -> bool:
        return self.value() >= self.target

    def cells(self) -> list[str]:
        ratios = [theirs / ours for theirs, ours in zip(self.theirs, self.ours, strict=True)]
        times = [_number(seconds * 1e6) for seconds in self.medians()]
        spread = f"{_number(min(ratios))} to {_number(max(ratios))}"
        return [self.what, self.peer, *times, f"{_number(self.value())}x", spread, f"{self.target:g}x"]


class CpuShare(Row):
    """Shares of one core. The target is a ceiling for ours."""

    HEADER = ("", "against", "its share", "instep", "target")

    def value(self) -> float:
        return self.medians()[1]

    def holds(self) -> bool:
        return self.value() < self.target

    def cells(self) -> list[str]:
        return [
            self.what,
            self.peer,
            *(f"{share:.2%}" for share in self.medians()),
            f"under {self.target:.0%}",
        ]


@dataclass
class Ceiling:
    """A figure with no peer, once for each launch."""

    HEADER = ("", "instep", "range over launches", "target")

    what: str
    unit: str
    ours: list[float]
    target: float

    def holds(self) -> bool:
        return statistics.median(self.ours) <= self.target

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"value": statistics.median(self.ours), "holds": self.holds()}

    def cells(self) -> list[str]:
        middle, least, most = (_number(pick(self.ours)) for pick in (statistics.median, min, max))
        return [self.what, f"{middle} {self.unit}", f"{least} to {most}", f"at most {self.target:g}"]


@dataclass
class UnderKills:
    """One contender's run, with a figure for each kill. A peer has no target."""

    HEADER = (
        *("", "undisturbed steps/s", "share of that speed", "the same, by counting", "time lost per kill, s"),
        *("range over kills", "steps lost per kill", "target"),
    )

    what: str
    period: float
    calm_rates: list[float]
    counted_shares: list[float]
    seconds_lost: list[float]
    steps_lost: list[int]
    target: float | None

    def value(self) -> float:
        # Means, since a rare long recovery costs a job all of its time.
        return max(0, 1 - statistics.mean(self.seconds_lost) / self.period)

    def holds(self) -> bool | None:
        return None if self.target is None else self.value() >= self.target

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"value": self.value(), "holds": self.holds()}

    def cells(self) -> list[str]:
        return [
            self.what,
            _number(statistics.mean(self.calm_rates)),
            f"{self.value():.1%}",
            f"{statistics.mean(self.counted_shares):.0%}",
            _number(statistics.mean(self.seconds_lost)),
            f"{_number(min(self.seconds_lost))} to {_number(max(self.seconds_lost))}",
            f"{statistics.mean(self.steps_lost):.1f}",
            "" if self.target is None else f"at least {self.target:.0%}",
        ]


@dataclass
class Unmeasured:
    """A peer that would not run here."""

    what: str
    reason: str

    def holds(self) -> None:
        return None

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"value": None, "holds": None}

    def cells(self) -> list[str]:
        return [self.what, f"not measured: {self.reason}", *[""] * (len(UnderKills.HEADER) - 2)]


Table = list[Speedup] | list[CpuShare] | list[Ceiling] | list[UnderKills | Unmeasured]
_HOLDS = {True: "yes", False: "**no**", None: ""}


def size_name(size: int) -> str:
    for unit, name in ((2**20, "MiB"), (2**10, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def markdown(tables: dict[str, Table], facts: dict[str, str]) -> str:
    parts = []
    for title, rows in tables.items():
        body = [[*row.cells(), _HOLDS[row.holds()]] for row in rows]
        parts += [f"### {title}", _table([*rows[0].HEADER, "holds"], body)]
    parts += ["### Measured on", _table(["", ""], [list(fact) for fact in facts.items()])]
    return "\n\n".join(parts)
