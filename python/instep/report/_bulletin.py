"""The supervisor's own events of one attempt, in memory where its ranks can read them for their logs."""

import json
import os
import time
from typing import Any


class Bulletin:
    def __init__(self) -> None:
        self._memory = os.memfd_create("instep-bulletin")
        self._size = 0
        # Ranks open it by name, so that they hold no descriptor which their children would inherit.
        self.path = f"/proc/{os.getpid()}/fd/{self._memory}"

    def post(self, event: str, text: str, details: dict[str, Any]) -> None:
        if event == "restarting":
            self._size = 0
            os.ftruncate(self._memory, 0)
        line = json.dumps([time.time(), event, text, details]) + "\n"
        self._size += os.pwrite(self._memory, line.encode(), self._size)

    def close(self) -> None:
        os.close(self._memory)
