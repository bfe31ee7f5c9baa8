"""Reports each case, on each transport and number of ranks, as a test.

Only selected cases run, so `-k "auto-3 and sparse"` starts three ranks once.
"""

import functools

import pytest

from .cases import CASES
from .launches import LAUNCH_SECONDS, MAX_LAUNCHES, Launches

# Across hosts, all calls but all_reduce take the Gloo route, and so do the groups of three.
QUICK = {"auto": (1, 2, 3), "gloo": (2,), "hosts": (4,)}
ALL = {"auto": range(1, 6), "gloo": range(1, 6), "hosts": (4,)}
HUGE = {"auto": (2,), "gloo": (2,)}


def runs(rank_counts: dict, quick: dict, huge: bool) -> list:
    return [
        pytest.param(
            transport,
            ranks,
            name,
            id=f"{transport}-{ranks}-{name.removeprefix('test_')}",
            marks=[] if ranks in quick.get(transport, ()) else [pytest.mark.slow],
        )
        for transport, counts in rank_counts.items()
        for ranks in counts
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
@pytest.mark.parametrize(
    ("transport", "ranks", "name"), runs(ALL, QUICK, huge=False) + runs(HUGE, {}, huge=True)
)
def test_case(launches, transport, ranks, name):
    if faults := launches(transport, ranks, CASES[name].huge).faults_of(name):
        pytest.fail("\n".join(faults), pytrace=False)
