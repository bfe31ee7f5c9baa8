"""Keeps the timers of Gloo, NCCL and the store from acting before the supervisor's."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from instep.rank import _guard, _torch
from instep.rank._boot import OBSERVE_VARIABLE

LIFTED = timedelta(days=3650)

_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Timers:
    """Those of one group that is about to be made."""

    def __init__(self, c10d: ModuleType, backend: Any, timeout: timedelta | None) -> None:
        self._c10d = c10d
        default = _torch.default_timeout(c10d, backend)
        self.timeout = default if timeout is None else timeout
        # Frameworks pass torch's default when their user has chosen nothing.
        self.chosen = self.timeout != default
        names = _torch.backend_names(c10d, backend)
        nccl = {name for name in names if name.startswith("nccl")}
        ours = not os.environ.get(OBSERVE_VARIABLE) and not _torch.wraps_backends(c10d)
        self.watches_nccl = ours and bool(nccl) and not keeps_nccl_watchdog()
        known = {"gloo"} | (nccl if self.watches_nccl else set())
        self._lifted = ours and not self.chosen and names <= known

    @contextlib.contextmanager
    def lifted(self, arguments: dict[str, Any]) -> Iterator[None]:
        """For the call that makes the group, with `arguments`."""
        with contextlib.ExitStack() as undo:
            if self.watches_nccl:
                undo.enter_context(_variable(_HANDLING, "0"))  # a backend reads it when it is made
            if self._lifted:
                arguments["timeout"] = LIFTED
                options = arguments.get("pg_options") or arguments.get("backend_options")
                _torch.replace_timeout_of_options(options, self.timeout, LIFTED)
                if (store := arguments.get("store")) is not None:
                    undo.callback(store.set_timeout, store.timeout)
                    store.set_timeout(LIFTED)
            yield

    def restore_own_store(self) -> None:
        """The store of init_process_group serves the program too, in waits that instep cannot see."""
        if self._lifted:
            _torch.default_store(self._c10d).set_timeout(self.timeout)

    def hand_over(self, group: Any, gloo: Any, *, gloo_is_supervised: bool) -> None:
        """Once the group is made. Gloo gets its timer back where the supervisor cannot see all members."""
        if gloo is not None and not self.chosen and (gloo_is_supervised or self._lifted):
            _torch.set_timeout(gloo, LIFTED if gloo_is_supervised else self.timeout)
        if self.watches_nccl:
            _guard.watch_device(self._c10d, group, LIFTED if self._lifted else timedelta())


def keeps_nccl_watchdog() -> bool:
    """In two modes NCCL aborts its calls without ending the process, and the program counts on that."""

    def setting(name: str) -> str:
        return os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).lower()

    blocking = setting("NCCL_BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")
    return _torch.is_rocm() or blocking or setting("NCCL_ASYNC_ERROR_HANDLING") == "2"


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
