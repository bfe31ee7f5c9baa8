"""Neither framework is a dependency."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_importing_without_the_framework_says_what_to_install(name):
    program = f"import sys; sys.modules[{name!r}] = None; import instep.{name}"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert f"instep.{name} needs {name.title()}: pip install {name}" in run.stderr.splitlines()[-1]
