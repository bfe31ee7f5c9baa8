"""Plain PyTorch programs that go wrong as users' programs do, and some that only look as if they might."""

import sys
from pathlib import Path

import pytest

from verdicts import check_healthy, check_verdict, free_port

SCENARIOS = Path(__file__).with_name("scenarios")
# `make test` has the verdicts of both transports in test_verdicts.py and test_waits.py.
both_transports = pytest.mark.parametrize("transport", ["auto", pytest.param("gloo", marks=pytest.mark.slow)])


@both_transports
@pytest.mark.parametrize(
    ("name", "ranks", "kind", "culprits", "hint"),
    [
        ("exception_on_one_rank", 2, "mismatch", [], "10th backward pass; rank 1 ran 9"),
        ("validation_on_one_rank", 2, "mismatch", [], "model.module"),
        ("uneven_two_models", 3, "mismatch", [0], "Join"),
        ("log_on_rank_zero", 3, "mismatch", [0], "metric"),
        ("same_bytes_other_dtype", 3, "mismatch", [1], "same dtype"),
        ("ring_sends_first", 3, "mismatch", [], "isend"),
        ("groups_in_other_order", 3, "mismatch", [2], "new_group"),
        ("exit_zero_on_empty_shard", 3, "left", [1], ""),
        ("branch_unused_on_one_rank", 2, "exception", [1], "captions.weight, captions.bias"),
        ("segfault_in_decoder", 2, "killed", [1], ""),
    ],
)
def test_fault_ends_in_its_verdict(run, transport, name, ranks, kind, culprits, hint):
    script = SCENARIOS / f"{name}.py"
    result = run("--transport", transport, "--nproc-per-node", ranks, script)
    check_verdict(result, script, kind, culprits)
    assert hint in result.verdict["hint"]
    assert "done" not in result.stdout or transport == "gloo"


@both_transports
def test_rank_that_stops_early_under_mp_spawn_is_named(instep, transport):
    script = SCENARIOS / "early_stop_on_one_rank.py"
    result = instep("watch", "--transport", transport, sys.executable, script, env={"FREE_PORT": free_port()})
    check_verdict(result, script, "left", [0])
    assert "stopped early" in result.verdict["hint"]


@both_transports
def test_stuck_loader_worker_is_named_at_the_stall_timeout(run, transport):
    script = SCENARIOS / "worker_inherits_lock.py"
    result = run("--transport", transport, "--stall-timeout", 3, "--nproc-per-node", 2, script)
    check_verdict(result, script, "stalled", [1])
    assert f"stuck at {script}:24" in result.verdict["hint"]


@both_transports
def test_rank_that_never_joins_is_absent(instep, tmp_path, transport):
    script = SCENARIOS / "waits_for_file_before_init.py"
    flags = ("--transport", transport, "--stall-timeout", 1, "--nproc-per-node", 2)
    result = instep("run", *flags, script, env={"TMPDIR": tmp_path})
    check_verdict(result, script, "absent", [1])
    assert result.verdict["hint"] == ""


@both_transports
@pytest.mark.parametrize(
    ("name", "ranks"),
    [("first_rank_prepares_alone", 3), ("join_then_save_alone", 2), ("async_in_any_order", 3)],
)
def test_healthy_program_gets_no_verdict(run, transport, name, ranks):
    # The timeout is shorter than their waits, which the awaited rank's progress must extend.
    flags = ("--transport", transport, "--stall-timeout", 3, "--nproc-per-node", ranks)
    result = run(*flags, SCENARIOS / f"{name}.py")
    check_healthy(result)
    assert "done" in result.stdout
