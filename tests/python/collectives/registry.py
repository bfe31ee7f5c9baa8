"""The list of cases, which pytest and the ranks both read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

# "hosts" is `auto` on two hosts.
TRANSPORTS = ("auto", "gloo", "hosts")


@dataclass(frozen=True)
class Case:
    run: Callable
    min_ranks: int
    transports: tuple[str, ...]
    seconds: int
    huge: bool


CASES: dict[str, Case] = {}


def case(*, each: Iterable[Callable] = (), min_ranks=1, only=None, seconds=40, huge=False):
    """Registers `function(world)`, or `function(world, item)` once for each item of `each`.

    `only` names the one transport that it holds for. A `huge` case runs apart, with two ranks.
    """

    def register(function):
        variants = {
            f"{function.__name__}({item.__name__})": lambda world, item=item: function(world, item)
            for item in each
        }
        for name, run in (variants or {function.__name__: function}).items():
            assert name not in CASES, f"two cases are named {name}"
            CASES[name] = Case(run, min_ranks, (only,) if only else TRANSPORTS, seconds, huge)
        return function

    return register
