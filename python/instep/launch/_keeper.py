"""Splits this process into the supervisor and its keeper, each of which clears up when the other dies."""

import os
import shutil
import signal
from collections.abc import Callable, Sequence

from instep._core import Keeper
from instep.launch._messages import say


def under_keeper(signals: Sequence[int], supervise: Callable[[Keeper, str], int], owner: int = 0) -> int:
    """Calls `supervise` in a child, and returns its status once nothing of the job is left.

    `supervise` also gets the path of a folder that ranks may make, and that goes however the job ends.
    """
    keeper = Keeper(signals)
    scratch = os.path.abspath(
        os.path.join(os.environ.get("TMPDIR") or "/tmp", f"instep-{os.urandom(4).hex()}")
    )
    supervisor = os.fork()
    if supervisor == 0:
        status = 1
        try:
            keeper.become_supervisor()
            status = supervise(keeper, scratch)
        except Exception as error:
            say(f"the supervisor failed: {error!r}")
        finally:
            if keeper.gone:
                shutil.rmtree(scratch, ignore_errors=True)
            os._exit(status)  # what the caller holds is the keeper's to release
    status = os.waitstatus_to_exitcode(keeper.keep(supervisor, owner))
    shutil.rmtree(scratch, ignore_errors=True)
    if status < 0:
        say(f"the supervisor died ({signal.strsignal(-status)}), so its job has been killed")
    return status if status >= 0 else 128 - status
