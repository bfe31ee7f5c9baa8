"""Reports each case, on each transport and number of ranks, as a test.

Only selected cases run, so `-k "auto-3 and sparse"` starts three ranks once.
"""

import functools

import pytest

from .cases import CASES
from .launches import LAUNCH_SECONDS, MAX_LAUNCHES, Launches
from .registry import TRANSPORTS

MOST_QUICK_RANKS = {"auto": 4, "gloo": 3}


def runs(rank_counts, huge: bool) -> list:
    return [
        pytest.param(
            transport,
            ranks,
            name,
            id=f"{transport}-{ranks}-{name.removeprefix('test_')}",
            marks=[pytest.mark.slow] if ranks > MOST_QUICK_RANKS[transport] else [],
        )
        for ranks in rank_counts
        for transport in TRANSPORTS
        for name, case in CASES.items()
        if case.huge == huge and ranks >= case.min_ranks and transport in case.transports
    ]


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory, guard):
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]

    @functools.cache
    def launches_for(transport: str, ranks: int, huge: bool) -> Launches:
        names = [
            run["name"]
            for run in selected
            if (run["transport"], run["ranks"], CASES[run["name"]].huge) == (transport, ranks, huge)
        ]
        return Launches(tmp_path_factory.mktemp(f"{transport}-{ranks}-"), transport, ranks, names)

    return launches_for


@pytest.mark.timeout(LAUNCH_SECONDS * MAX_LAUNCHES)
@pytest.mark.parametrize(("transport", "ranks", "name"), runs(range(1, 6), huge=False) + runs([2], huge=True))
def test_case(launches, transport, ranks, name):
    if faults := launches(transport, ranks, CASES[name].huge).faults_of(name):
        pytest.fail("\n".join(faults), pytrace=False)
