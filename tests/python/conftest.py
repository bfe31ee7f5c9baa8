"""Fixtures that bind the harness to a test's own directory."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import harness
from warm_runs import run_warm


def pytest_configure() -> None:
    # A run in the background or under nohup ignores these. Children inherit that, but not a handler.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_finish(session: pytest.Session) -> None:
    # A hook, because a fixture would count towards the first test's timeout.
    if session.items and not session.config.option.collectonly:
        harness.build_guard()
        if any("nccl_like" in getattr(item, "fixturenames", ()) for item in session.items):
            subprocess.run([sys.executable, "-P", Path(__file__).parent / "nccl_like/build.py"], check=False)


@pytest.fixture(scope="session")
def guard() -> None:
    """Fails at once where the guard does not build, so that each test does not try again."""
    build = harness.build_guard()
    if build.returncode != 0:
        pytest.fail(f"`instep build` failed:\n{build.stderr}", pytrace=False)


@pytest.fixture
def instep(tmp_path: Path, guard: None) -> Callable[..., harness.Result]:
    """`instep(*args, env=None, cwd=None, timeout=60)` runs instep to its end."""
    return functools.partial(harness.run_instep, tmp_path)


@pytest.fixture(params=["warm", pytest.param("cold", marks=pytest.mark.slow)])
def run(request, instep, tmp_path, tmp_path_factory, monkeypatch) -> Callable[..., harness.Result]:
    """`run(*flags, script)` is `instep run`, for a test that is not about how ranks start or end."""
    if request.param == "cold":
        return functools.partial(instep, "run")
    # The same for all tests, so that they share one warm parent.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    return functools.partial(run_warm, tmp_path / "run")


@pytest.fixture
def start_instep(tmp_path: Path, guard: None) -> Iterator[Callable[..., harness.Running]]:
    """`start_instep(*args, env=None, cwd=None)` returns at once. Call `wait` for the result."""
    with contextlib.ExitStack() as started:

        def start(*args: object, **options: Any) -> harness.Running:
            return started.enter_context(harness.start_instep(tmp_path, *args, **options))

        yield start


@pytest.fixture
def script(tmp_path: Path) -> Callable[..., Path]:
    """`script(text, name="train.py")` writes a dedented file in the test's directory."""
    return functools.partial(harness.write_script, tmp_path)


@pytest.fixture
def nccl_like(monkeypatch: pytest.MonkeyPatch) -> None:
    """Lets the test's scripts `import nccl_like`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
