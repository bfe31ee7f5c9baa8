"""Installs instep as a user would, with no network, and uses it away from the checkout."""

import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import harness

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = ("--no-build-isolation", "--no-index", "--no-deps")

# A test may compile both the core and the guard.
pytestmark = pytest.mark.timeout(900)


def run(folder: Path, *command: str | Path) -> str:
    """Returns all that the command printed. It must succeed."""
    variables = harness.environment(folder, {"PYTHONPATH": None})
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def install(folder: Path, requirement: str | Path) -> Path:
    """Installs instep in a new environment that borrows our dependencies, and returns its prefix."""
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    borrowed = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    (site / "zz-borrowed.pth").write_text("\n".join(borrowed))
    # Otherwise pip would take our own instep, which is among the borrowed, for the one asked for.
    run(folder, prefix / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement)
    return prefix


def check_demo(folder: Path, prefix: Path) -> None:
    where = "import instep._core; print(instep.__file__); print(instep._core.__file__)"
    for file in run(folder, prefix / "bin/python", "-c", where).splitlines():
        assert Path(file).is_relative_to(prefix)
    printed = run(folder, prefix / "bin/instep", "demo")
    assert "held-out" in printed
    assert "different collectives" in printed


def source_files(folder: str, pattern: str) -> set[str]:
    files = {str(path.relative_to(ROOT / folder)) for path in (ROOT / folder).glob(pattern)}
    assert files
    return files


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT)
    (built,) = folder.glob("instep-*.whl")
    return built


def test_demo_runs_from_a_wheel(wheel: Path, tmp_path: Path) -> None:
    check_demo(tmp_path, install(tmp_path, wheel))


def test_wheel_holds_the_start_up_hook_and_the_source_of_the_guard(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"instep.pth", "instep/py.typed"} <= names
    assert source_files("python", "instep/**/*.py") <= names
    assert {f"instep/_source/{file}" for file in source_files("src", "instep/guard/**/*pp")} <= names


def test_wheel_does_not_link_torch(wheel: Path, tmp_path: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        libraries = [archive.extract(name, tmp_path) for name in archive.namelist() if name.endswith(".so")]
    assert libraries
    needed = [line for line in run(tmp_path, "readelf", "-d", *libraries).splitlines() if "NEEDED" in line]
    assert needed
    assert not [line for line in needed if "torch" in line or "c10" in line]


def test_sdist_holds_all_that_the_build_reads_and_nothing_built(tmp_path: Path) -> None:
    run(tmp_path, sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, ROOT)
    (sdist,) = tmp_path.glob("instep-*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"CMakeLists.txt", "pyproject.toml", "README.md", "python/instep.pth"} <= names
    assert source_files(".", "src/**/*pp") | source_files(".", "python/**/*.py") <= names
    assert not [name for name in names if name.startswith(("build/", ".venv/")) or name.endswith(".pyc")]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_demo_runs_from_a_git_url(tmp_path: Path) -> None:
    """Only what is committed is installed, so this also finds a file that was never added."""
    check_demo(tmp_path, install(tmp_path, f"git+{ROOT.as_uri()}"))
