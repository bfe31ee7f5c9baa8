"""Reaches the moments of a framework's loop for which it calls no callback."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from instep._core import Refused

Stock = Callable[..., Any]


class Wrappers(contextlib.ExitStack):
    """Each is set on one object, never on a class, and goes with `close`."""

    def __init__(self, framework: str) -> None:
        super().__init__()
        self._framework = framework

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the stock method, and then its arguments."""
        if (stock := getattr(owner, name, None)) is None:
            raise Refused(
                f"Resilient does not work with {self._framework}, whose {type(owner).__name__} has no "
                f"{name}. docs/callbacks.md names the versions that it works with"
            )

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        if name in vars(owner):
            self.callback(setattr, owner, name, stock)
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, wrapped)

    def before(self, owner: object, name: str, action: Callable[[], object]) -> None:
        def wrapper(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
            action()
            return stock(*args, **kwargs)

        self.around(owner, name, wrapper)

    def after(self, owner: object, name: str, action: Callable[[], object]) -> None:
        def wrapper(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            action()
            return result

        self.around(owner, name, wrapper)
