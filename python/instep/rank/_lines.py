"""Helps to find the user's line where a stack does not show it, or shows another's code as the user's."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any

from instep._core import Member

Line = tuple[str, int]

_ENTRY_POINT = rb"(?sm)\A#!.*^\s*from [\w.]+ import \w+$.*^\s+sys\.exit\([\w.]+\(\)\)\s*\Z"


def files_of_others() -> list[str]:
    """Those that are neither installed nor the user's."""
    program = (sys.argv or [""])[0]
    # multiprocessing starts its children with `python -c`, and dataclasses generate code under that name.
    files = [] if program == "-c" else ["<string>"]
    if not program.endswith(".py") and _is_entry_point(program):
        files += [program, os.path.join(os.getcwd(), program)]
    return files


def _is_entry_point(program: str) -> bool:
    """Whether an installer wrote it, to call a package's function."""
    try:
        if not os.path.isfile(program):
            return False
        with open(program, "rb") as file:
            return re.match(_ENTRY_POINT, file.read(1024)) is not None
    except OSError:
        return False


def encode(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[bytes, bytes, int]]:
    return [
        (os.fsencode(frame.f_code.co_filename), frame.f_code.co_name.encode(errors="replace"), line or 0)
        for frame, line in frames
    ]


def here() -> Line | None:
    import traceback

    stack, member = encode(traceback.walk_stack(sys._getframe())), Member.current()
    if member is None or (depth := member.users_depth(stack)) is None:
        return None
    file, _, line = stack[depth]
    return os.fsdecode(file), line


def call_from(line: Line | None, function: Callable[[], Any]) -> Any:
    """For work that another thread or process has handed over. Its stack then shows where that was."""
    return function() if line is None else eval(_call_at(*line), {"function": function})


@functools.lru_cache(maxsize=1024)
def _call_at(file: str, line: int) -> CodeType:
    import ast

    tree = ast.parse("function()", mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.expr):
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = -1  # so that a traceback underlines nothing
    return compile(tree, file, "eval").replace(co_name="<started here>")


def follow_submissions(module: ModuleType) -> None:
    """Covers the module's own thread pools."""
    if (stock := getattr(module, "ThreadPoolExecutor", None)) is None:
        return

    def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stock.submit(pool, call_from, here(), functools.partial(function, *args, **kwargs))

    vars(module)["ThreadPoolExecutor"] = type(stock.__name__, (stock,), {"submit": submit})
