"""The callbacks under trainers whose model is on the pretend GPU."""

import pytest

from callbacks.runs import KILL, SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS), pytest.mark.usefixtures("nccl_like")]


def test_kills_lose_nothing(runs):
    faults = ["backward", 2, None, "outrun", 2], ["batch end", 6, 0, KILL, 6], ["validation", 8, 1, KILL, 8]
    runs.check_survives({"on device": {}}, *faults)


def test_what_a_module_has_gathered_comes_back_on_its_devices(lightning):
    lightning.check_survives({"on device": {}, "model": "habits"}, ["validation", 8, 1, KILL, 8])


def test_manual_step_gives_no_copy_that_is_queued_behind_its_gradients(lightning):
    options = {"on device": {}, "model": "manual", "trainer": {"accumulate_grad_batches": 1, "max_epochs": 1}}
    lightning.check_survives(options, ["backward", 3, None, "outrun", 3], ["after update", 5, 0, KILL, 5])
