"""What `run` and `watch` do once their flags are read."""

from collections.abc import Callable
from contextlib import ExitStack

from instep.cli._parser import Options
from instep.launch._interrupts import interruptible
from instep.launch._plan import Plan


def launch(prepare: Callable[[Options, ExitStack], Plan], options: Options) -> int:
    with ExitStack() as held:
        with interruptible():
            plan = prepare(options, held)
            from instep.launch._supervise import supervise  # loads the core, which is now known to exist

        return supervise(plan)
