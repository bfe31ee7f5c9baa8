"""A project that the test freezes, edits as an editor would, and then runs."""

import os
import subprocess
import sys
import tarfile
import textwrap

import harness
from instep.source import _freeze


class Project:
    def __init__(self, tmp_path):
        self.tmp_path = tmp_path
        self.folder = tmp_path / "mon projet été"
        self.run_dir = tmp_path / "run"
        self.variables = {}

    def __truediv__(self, name):
        return self.folder / name

    def write(self, files):
        for name, text in files.items():
            path = self / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())

    def freeze(self, *search_path, main="train.py"):
        self.variables = _freeze.freeze(self.run_dir, list(map(str, search_path)), self / main)
        return self.variables

    def saved(self):
        """What was saved at launch, by path from the project's folder."""
        with tarfile.open(self.run_dir / "frozen-source/launch.tar") as archive:
            return {
                os.path.relpath(f"/{it.name}", self.folder): archive.extractfile(it).read() for it in archive
            }

    def run(self, *arguments, status=0, env=None, cwd=None):
        """Runs Python as a worker of a run would be: instep's hooks start, but no supervisor answers."""
        changes = {"_INSTEP_SUPERVISOR": "none", "PYTHONDONTWRITEBYTECODE": None, **self.variables}
        result = subprocess.run(
            [sys.executable, *map(os.fspath, arguments or ["train.py"])],
            cwd=cwd or self.folder,
            env=harness.environment(self.tmp_path, changes | (env or {})),
            capture_output=True,
            errors="replace",
            timeout=60,
        )
        assert result.returncode == status, result.stderr
        return result

    def output(self, *arguments, **options):
        return self.run(*arguments, **options).stdout.strip()
