"""The warnings for drifted replicas and a forgotten `set_epoch`. The programs are in quiet_faults.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from cluster.hosts import Hosts

PROGRAMS = Path(__file__).with_name("quiet_faults.py")
CORRECT = re.findall(r"^def (correct_\w+)", PROGRAMS.read_text(), re.MULTILINE)
DRIFT = "warning: the DDP replicas of ranks 0 and 1 have drifted apart"
ORDER = "warning: a DistributedSampler repeats its order, since set_epoch is never called"


def line_marked(mark):
    lines = PROGRAMS.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


def warnings_of(result):
    """Each as its summary, its lines and the first line of its hint."""
    assert result.status == 0, result.stderr
    events = map(json.loads, (result.run_dir / "events.jsonl").read_text().splitlines())
    found = [it for it in events if it["event"] == "warning" and it.get("summary") in (DRIFT, ORDER)]
    assert len(found) == len(re.findall("drifted apart|repeats its order", result.stderr)), result.stderr
    assert all(rank["file"] == str(PROGRAMS) for it in found for rank in it["ranks"])
    return sorted(
        (it["summary"], {rank["line"] for rank in it["ranks"]}, it["hint"].partition("\n")[0]) for it in found
    )


@pytest.fixture
def watch(instep):
    return lambda *names: instep("watch", sys.executable, PROGRAMS, *names, timeout=200)


def test_correct_programs_get_no_warning_and_the_faulty_ones_after_them_do(watch):
    """Only the first fault of a kind is told, so a false warning would take the place of these."""
    faulty = "own_gradient_after_lost_steps", "no_set_epoch_in_short_epochs_with_workers"
    order, drift = warnings_of(watch(*CORRECT, *faulty))
    assert order[:2] == (ORDER, {line_marked("repeats with workers")})
    assert drift[:2] == (DRIFT, {line_marked("drifts in a Job")})


def test_each_fault_gets_one_warning_with_its_line(instep):
    names = "unfrozen_after_wrapping", "forward_past_the_wrapper", "no_set_epoch", "no_set_epoch"
    result = instep("run", "--nproc-per-node", 2, PROGRAMS, *names, timeout=200)
    order, drift = warnings_of(result)
    assert order[:2] == (ORDER, {line_marked("repeats")})
    assert drift == (DRIFT, {line_marked("drifts")}, "They differ in 2.bias.")
    assert "optimizer.step()" in result.stderr and "for batch in batches:" in result.stderr


@pytest.mark.slow
def test_two_samplers_over_one_dataset_do_not_hide_each_other(watch):
    (order,) = warnings_of(watch("two_views_of_one_dataset"))
    assert order[:2] == (ORDER, {line_marked("repeats in two views")})


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--observe", "--transport=gloo"])
def test_warnings_are_the_same_on_gloo(instep, flag):
    names = *(name for name in CORRECT if "job" not in name and "lost" not in name), "unfrozen_after_wrapping"
    result = instep(
        "watch", flag, sys.executable, PROGRAMS, *names, "new_sampler_for_each_epoch", timeout=200
    )
    order, drift = warnings_of(result)
    assert order[:2] == (ORDER, {line_marked("repeats anew")})
    assert drift == (DRIFT, {line_marked("drifts")}, "They differ in 2.bias.")


@pytest.mark.slow
def test_every_host_warns_of_drift_between_hosts(tmp_path, guard):
    with Hosts(tmp_path) as hosts:
        command = PROGRAMS, *CORRECT, "own_gradient_after_lost_steps", "no_set_epoch"
        for result in hosts.run(2, command=command, timeout=220):
            order, drift = warnings_of(result)
            assert (order[0], drift[:2]) == (ORDER, (DRIFT, {line_marked("drifts in a Job")}))
            assert re.search(r"ranks 0 and 1 on host0 and host1 +after \d+ updates", result.stderr)


@pytest.mark.slow
def test_correct_programs_get_no_warning_on_two_hosts_of_two_ranks(tmp_path, guard):
    with Hosts(tmp_path) as hosts:
        results = hosts.run(2, ranks=2, command=(PROGRAMS, *CORRECT), timeout=220)
        assert [warnings_of(result) for result in results] == [[], []]


@pytest.mark.slow
def test_checks_change_no_result_no_random_stream_and_no_compiled_graph(watch, tmp_path):
    names = "seeded", "compiled_step", "forward_past_the_wrapper"
    watched = watch(*names)
    assert [summary for summary, _, _ in warnings_of(watched)] == [ORDER, DRIFT]
    stock = subprocess.run(
        [sys.executable, PROGRAMS, *names],
        env=harness.environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=200,
        check=True,
    )
    results = sorted(stock.stdout.splitlines())
    assert len(results) == 2 and sorted(watched.stdout.splitlines()) == results
