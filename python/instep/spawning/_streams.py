"""Gives the ranks' output to `sys.stdout` and `sys.stderr`, also where these are a notebook's."""

import codecs
import contextlib
import os
import sys


class Stream:
    def __init__(self, name: str, number: int) -> None:
        self._target = getattr(sys, name)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.pipe: int | None = None
        with contextlib.suppress(Exception):
            self._target.flush()
        if self._target is not None and self._target is getattr(sys, f"__{name}__") and _is_open(number):
            self.hosts_end = os.dup(number)
        else:
            self.pipe, self.hosts_end = os.pipe()
            os.set_blocking(self.pipe, False)

    def forward(self) -> bool:
        """Returns whether there was something to pass on."""
        try:
            data = b"" if self.pipe is None else os.read(self.pipe, 2**16)
        except BlockingIOError:
            return False
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
            self._target.write(self._decoder.decode(data))
            self._target.flush()
        return bool(data)

    def close(self) -> None:
        while self.forward():
            pass
        for end in (self.pipe, self.hosts_end):
            if end is not None:
                os.close(end)


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True
