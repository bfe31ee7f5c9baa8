"""Unedited programs train as under torchrun, and a fault in them gets a verdict with the user's lines."""

import functools
import json
import math
import sys

import pytest

from frameworks.cases import FAULTS, PROGRAMS
from harness import run_instep
from verdicts import check_healthy, check_verdict, free_port, marked_lines

pytestmark = pytest.mark.timeout(1200)

# These need only torch and no compiler, and share their launches.
QUICK = ("fsdp2", "tensor_parallel", "pipeline", "checkpoint")
WATCHERS = dict.fromkeys((*QUICK, "compiled", "transformers_trainer"), ("watch-torchrun",)) | {
    "lightning_trainer": ("watch-python", "watch-ddp_spawn"),
    "lightning_fabric": ("watch-python",),
    "accelerate_loop": ("watch-accelerate",),
}
LAUNCHES = [(name, launcher) for name, watchers in WATCHERS.items() for launcher in ("run", *watchers)]


@pytest.fixture(scope="module")
def train(tmp_path_factory, start):
    @functools.cache
    def train_all(names, launcher):
        folder, words = tmp_path_factory.mktemp(launcher), [PROGRAMS / f"{name}.py" for name in names]
        if len(words) > 1:
            words = [PROGRAMS / "in_turn.py", *(word for path in words for word in (path, free_port()))]
        check_healthy(start(folder, launcher, *words).wait(500))
        return folder

    def train(name, launcher):
        folder = train_all(QUICK if name in QUICK else (name,), launcher)
        return [json.loads((folder / f"{name}-{rank}.outcome").read_text()) for rank in range(2)]

    return train


@pytest.mark.parametrize(
    ("name", "launcher"),
    [
        it if it[0] in QUICK and it[1] == "run" else pytest.param(*it, marks=pytest.mark.slow)
        for it in LAUNCHES
    ],
)
def test_losses_and_weights_have_the_same_bits_as_under_torchrun(train, name, launcher):
    stock = train(name, "torchrun")
    assert not any(rank["guarded"] for rank in stock)
    assert 0 < stock[1]["losses"][-1] < stock[1]["losses"][0] < math.inf
    assert train(name, launcher) == [rank | {"guarded": True} for rank in stock]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "launcher"),
    [
        (fault, launcher)
        for fault in FAULTS
        for name, launcher in LAUNCHES
        # The next test has the quick ones under `watch`.
        if name == FAULTS[fault].program and (name not in QUICK or launcher == "run")
    ],
)
def test_fault_is_shown_at_the_users_lines(start, tmp_path, fault, launcher):
    planted = FAULTS[fault]
    script = planted.plant(tmp_path)
    result = start(tmp_path, launcher, script).wait(500)
    # The command is then itself rank 0, which instep or Lightning may stop before it has exited.
    statuses = (1, 137, 143) if launcher == "watch-python" else (1,)
    check_verdict(result, script, planted.kind, list(planted.culprits), statuses)
    assert planted.hint in result.verdict["hint"]


def test_faults_that_need_only_torch_are_shown_under_watch(tmp_path, guard):
    faults = {fault.plant(tmp_path / name): fault for name, fault in FAULTS.items() if fault.program in QUICK}
    words = (word for script in faults for word in (script, free_port()))
    command = (sys.executable, PROGRAMS / "forked.py", *words)
    result = run_instep(tmp_path, "watch", *command, env={"OMP_NUM_THREADS": "1"}, timeout=500)
    events = map(json.loads, (result.run_dir / "events.jsonl").read_text().splitlines())
    verdicts = [event for event in events if event["event"] == "verdict"]
    assert len(verdicts) == len(faults), result.stderr
    for (script, fault), verdict in zip(faults.items(), verdicts, strict=True):
        assert (verdict["kind"], verdict["culprits"]) == (fault.kind, list(fault.culprits))
        lines = {rank["rank"]: rank["line"] for rank in verdict["ranks"] if rank["file"] == str(script)}
        assert lines == marked_lines(script), verdict
        assert fault.hint in verdict["hint"]
