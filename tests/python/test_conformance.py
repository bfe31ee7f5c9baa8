"""The quick part of PyTorch's own distributed tests, and the rules by which the two sides are compared."""

import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import harness

FOLDER = Path(__file__).resolve().parents[1] / "conformance"

_spec = importlib.util.spec_from_file_location("conformance_outcomes", FOLDER / "outcomes.py")
outcomes = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(outcomes)


def side(transport, **statuses):
    return {name: outcomes.Outcome(name, it, transports=[transport] * 3) for name, it in statuses.items()}


STOCK = side("gloo", first="passed", second="passed", broken="failed")


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("guard")
def test_quick_part_of_pytorchs_suite_passes_on_our_transport(tmp_path):
    command = [sys.executable, FOLDER / "run.py", "--quick", "--output", tmp_path / "output"]
    result = subprocess.run(
        command, env=harness.environment(tmp_path), capture_output=True, text=True, timeout=580, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    quick = tomllib.loads((FOLDER / "lists.toml").read_text())["quick"]
    assert f"instep: {len(quick)} passed, 0 failed, 0 skipped" in result.stdout
    assert "drew a verdict" not in result.stdout


@pytest.mark.parametrize("statuses", [{"second": "failed"}, {"second": "skipped"}, {}])
def test_test_that_passes_only_on_stock_is_a_fault(statuses):
    (fault,), _ = outcomes.compare(STOCK, side("instep", first="passed", **statuses), {})
    assert fault.startswith("second passes on stock Gloo")


def test_excused_test_is_no_fault_and_is_reported_whether_it_fails_or_passes():
    instep = side("instep", first="passed", second="failed")
    faults, remarks = outcomes.compare(STOCK, instep, {"first": "one reason", "second": "another"})
    assert faults == []
    assert remarks == ["first is excused, but passes", "second is excused: another"]


def test_pass_counts_only_if_every_rank_had_our_transport():
    instep = side("instep", first="passed", second="passed")
    instep["second"].transports[2] = "gloo"
    (fault,), _ = outcomes.compare(STOCK, instep, {})
    assert fault.startswith("second should have run on instep")


def test_run_in_which_nothing_passes_is_a_fault():
    faults, _ = outcomes.compare(side("gloo", first="skipped"), {}, {})
    assert "no test passed on gloo" in faults
