"""Compiling the guard at first use. A fake compiler keeps it quick; every other test uses the real result."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import harness
from instep.launch import _guard

# Notes each real job, holds it while the file `hold` exists, and fails it if `fail` does.
FAKE_COMPILER = """
    #!/bin/sh
    here=$(dirname "$0")
    case "$*" in *-fsyntax-only*) exit 0;; esac
    job="$*"
    while [ "$1" != -o ]; do shift; done
    echo half > "$2"
    touch "$TMPDIR/scratch.o"
    echo "$job" >> "$here/jobs"
    (while [ -e "$here/hold" ]; do sleep 0.02; done) & wait
    if [ -e "$here/fail" ]; then cat "$here/fail"; exit 1; fi
    echo whole > "$2"
"""


class Bench:
    """An empty cache and a fake compiler."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.cache = folder, folder / "cache"
        self.compiler = harness.write_script(folder, FAKE_COMPILER, "fake-c++")
        self.compiler.chmod(0o755)
        self.started: list[harness.Running] = []

    def start(self, **variables) -> harness.Running:
        variables = {"CXX": self.compiler, "INSTEP_CACHE_DIR": self.cache, **variables}
        self.started.append(harness.start_instep(self.folder, "build", env=variables))
        return self.started[-1]

    def start_and_hold(self) -> harness.Running:
        (self.folder / "hold").touch()
        build = self.start()
        harness.eventually(lambda: len(self.jobs()) == 2)  # so both run at once
        return build

    def release(self) -> None:
        (self.folder / "hold").unlink()

    def build(self, **variables) -> harness.Result:
        return self.start(**variables).wait()

    def jobs(self) -> list[str]:
        jobs = self.folder / "jobs"
        return jobs.read_text().splitlines() if jobs.exists() else []

    def contents(self) -> list[str]:
        """What each file in the cache's folders holds."""
        return [file.read_text() for file in self.cache.glob("*/**/*") if file.is_file()]

    def fake_torch(self, version: str, *, headers: bool = True, git: str = "abc", at: str = "site") -> str:
        """Returns a PYTHONPATH."""
        torch = self.folder / at / "torch"
        harness.write_script(torch, "raise AssertionError('torch was imported')", "__init__.py")
        harness.write_script(torch, f"__version__ = {version!r}\ngit_version = {git!r}", "version.py")
        if headers:
            harness.write_script(torch, "", "include/torch/csrc/distributed/c10d/ProcessGroup.hpp")
        return first_on_path(torch.parent)


def first_on_path(folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), harness.environment(folder).get("PYTHONPATH")]))


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for build in bench.started:
        build.kill()


def assert_refused(result: harness.Result, *phrases: str) -> None:
    assert result.status == 1 and result.stderr.count("\n") == 1, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def test_first_build_reports_progress_and_the_second_needs_no_compiler_and_writes_nothing(bench):
    first = bench.build()
    assert first.status == 0 and "compiling the guard for torch" in first.stderr
    assert Path(first.stdout.strip()).parent == bench.cache and bench.contents() == ["whole\n"] * 2

    # Modes do not stop root, so look for traces as well.
    for lock in bench.cache.glob("*.lock"):
        lock.unlink()
    bench.cache.chmod(0o555)
    os.utime(bench.cache, ns=(0, 0))
    second = bench.build(CXX="missing-compiler")
    bench.cache.chmod(0o755)
    assert (second.status, second.stdout, second.stderr) == (0, first.stdout, "")
    assert bench.cache.stat().st_mtime_ns == 0


def test_cache_is_under_the_xdg_cache_home_by_default(bench, tmp_path):
    result = bench.build(INSTEP_CACHE_DIR=None, XDG_CACHE_HOME=tmp_path / "xdg")
    assert Path(result.stdout.strip()).parent == tmp_path / "xdg/instep/guard"


def test_launches_at_the_same_time_compile_once(bench):
    builds = [bench.start_and_hold(), bench.start(), bench.start()]
    for waiting in builds[1:]:
        waiting.wait_for("waiting for another instep")
    bench.release()
    assert [build.wait().status for build in builds] == [0, 0, 0]
    assert len(bench.jobs()) == 2


def test_lock_dies_with_its_holder_whose_leavings_are_cleared(bench):
    holder, waiting = bench.start_and_hold(), bench.start()
    waiting.wait_for("waiting for another instep")
    holder.process.kill()  # its compilers live on, and must not hold the lock
    waiting.wait_for("compiling the guard for torch")
    bench.release()
    assert waiting.wait().status == 0
    assert bench.contents() == ["whole\n"] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_signal_leaves_no_compiler_running_and_nothing_half_made(bench, number):
    build = bench.start_and_hold()
    build.process.send_signal(number)
    result = build.wait()
    assert result.status == 128 + number and "Traceback" not in result.stderr
    assert bench.contents() == []


def test_failure_shows_the_first_errors_and_keeps_the_full_log(bench, tmp_path):
    errors = [f"x.cpp:{n}: error: fault {n}\n  note: detail {n}" for n in range(50)]
    (tmp_path / "fail").write_text("\n".join(errors))
    result = bench.build()
    assert result.status == 1 and "error: fault 0" in result.stderr and result.stderr.count("\n") < 12
    assert "detail 49" in Path(result.stderr.split()[-1]).read_text()
    assert bench.contents() == []
    (tmp_path / "fail").unlink()
    assert bench.build().status == 0


def test_entry_that_lost_a_file_is_made_whole(bench):
    next(Path(bench.build().stdout.strip()).iterdir()).unlink()
    assert bench.build().status == 0 and bench.contents() == ["whole\n"] * 2


def test_each_build_of_torch_gets_a_guard_of_its_own(bench):
    torches = [
        ("2.11.0", "a", "one"),
        ("2.12.0a0", "a", "one"),
        ("2.11.0", "b", "one"),
        ("2.11.0", "a", "two"),
    ]
    builds = [
        bench.build(PYTHONPATH=bench.fake_torch(version, git=git, at=at)) for version, git, at in torches
    ]
    assert [build.status for build in builds] == [0] * 4
    assert len({build.stdout for build in builds}) == 4


def test_changed_header_gets_a_new_guard(bench, tmp_path, monkeypatch):
    shutil.copytree(_guard._find_package() / "_source", tmp_path / "package/_source")
    monkeypatch.setattr(_guard, "_find_package", lambda: tmp_path / "package")
    monkeypatch.setenv("CXX", str(bench.compiler))
    monkeypatch.setenv("INSTEP_CACHE_DIR", str(bench.cache))
    before = _guard.ensure_guard()
    assert _guard.ensure_guard() == before
    with next(tmp_path.glob("package/_source/instep/os/*.hpp")).open("a") as header:
        header.write("\n")
    assert _guard.ensure_guard() != before


def test_torch_that_cannot_be_used_is_refused_with_advice(bench, tmp_path):
    assert_refused(
        bench.build(PYTHONPATH=bench.fake_torch("2.9.1+cpu")), "2.9.1+cpu is too old", "torch>=2.11"
    )
    bare = bench.fake_torch("2.11.0", headers=False, at="bare")
    assert_refused(bench.build(PYTHONPATH=bare), "no headers for torch.distributed", "USE_DISTRIBUTED=1")
    hider = harness.write_script(tmp_path, "import sys; sys.modules['torch'] = None", "no/sitecustomize.py")
    hidden = first_on_path(hider.parent)
    assert_refused(bench.build(PYTHONPATH=hidden), f"not installed for {sys.executable}", "pip install")
    assert bench.jobs() == []


def test_missing_compiler_is_refused_with_advice(bench, tmp_path):
    assert_refused(bench.build(CXX=None, PATH=tmp_path / "nothing"), "no C++ compiler", "install GCC")
    assert_refused(bench.build(CXX="missing-compiler"), "CXX", "'missing-compiler'")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC")
def test_old_compiler_is_refused_with_advice(bench):
    assert_refused(bench.build(CXX="g++ -U__GNUC__ -D__GNUC__=9"), "too old", "install GCC 11")


def test_cache_that_cannot_be_written_is_refused_with_advice(bench):
    assert_refused(bench.build(INSTEP_CACHE_DIR=bench.compiler / "cache"), "set INSTEP_CACHE_DIR")
