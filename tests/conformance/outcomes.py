"""What became of each test, and the comparison of the two sides."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Outcome:
    name: str
    status: str  # passed, skipped or failed
    reason: str = ""
    transports: list[str] = field(default_factory=list)  # by rank
    verdicts: list[str] = field(default_factory=list)
    seconds: float = 0


Outcomes = dict[str, Outcome]


def is_wanted(name: str, names: list[str] | None, parts: list[str]) -> bool:
    return (names is None or name in names) and (not parts or any(part in name for part in parts))


def append(file: Path, outcome: Outcome) -> None:
    with file.open("a") as lines:
        print(json.dumps(asdict(outcome)), file=lines)


def load(file: Path) -> Outcomes:
    """A later line about a test replaces an earlier one."""
    lines = file.read_text().splitlines() if file.exists() else []
    return {outcome.name: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}


def verdicts_in(events: Path) -> list[str]:
    # The last line may be half written.
    lines = events.read_text().split("\n")[:-1] if events.exists() else []
    found = (event for event in map(json.loads, lines) if event["event"] == "verdict")
    return [f"{verdict['kind']}: {verdict['summary']}" for verdict in found]


def passed(outcomes: Outcomes) -> list[str]:
    return [name for name, outcome in outcomes.items() if outcome.status == "passed"]


def faults_of_side(outcomes: Outcomes, transport: str) -> list[str]:
    """Why a side proves nothing: no test passed, or one did on the wrong transport."""
    if not passed(outcomes):
        return [f"no test passed on {transport}"]
    return [
        f"{name} should have run on {transport}, but its ranks had {outcomes[name].transports}"
        for name in passed(outcomes)
        if set(outcomes[name].transports) != {transport}
    ]


def compare(stock: Outcomes, instep: Outcomes, excused: dict[str, str]) -> tuple[list[str], list[str]]:
    """Returns the faults, which fail the run, and the remarks, which do not."""
    faults = faults_of_side(stock, "gloo") + faults_of_side(instep, "instep")
    remarks = []
    for name in passed(stock):
        outcome = instep.get(name, Outcome(name, "did not run"))
        remarks += [f"{name} drew a verdict: {verdict}" for verdict in outcome.verdicts]
        if outcome.status == "passed":
            if name in excused:
                remarks.append(f"{name} is excused, but passes")
        elif outcome.status == "failed" and name in excused:
            remarks.append(f"{name} is excused: {excused[name]}")
        else:
            faults.append(
                f"{name} passes on stock Gloo; on instep: {outcome.status}\n{outcome.reason}".strip()
            )
    return faults, remarks
