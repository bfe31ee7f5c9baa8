"""instep.lightning.Resilient under the real Trainer."""

import subprocess
import sys

import pytest
import torch

from callbacks.runs import KILL, NO_RESTART, SECONDS, WATCH, events, resumed_steps
from resuming.trainee import differences

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_lose_no_step(lightning, strategy):
    faults = ["forward", 2, 1, KILL, 2], ["backward", 6, 0, KILL, 6]
    lightning.run_calm({})
    lightning.check_survives({"trainer": {"strategy": strategy}, "calm": False}, *faults, launcher=WATCH)


@pytest.mark.parametrize("data", ["workers", "stream", "stateful stream", "instep"])
def test_each_batch_is_trained_once(lightning, data):
    lightning.check_survives({"data": data}, ["forward", 6, 0, KILL, 6], ["validation", 8, 1, KILL, 8])


def test_one_rank_shuffles_as_it_would_have(lightning):
    faults = ["forward", 2, 0, "raise", 2], ["forward", 9, 0, "raise", 9]
    options = {"trainer": {"strategy": "auto"}}
    lightning.check_survives(options, *faults, flags=("--nproc-per-node", 1))


def test_validations_within_an_epoch_and_after_max_steps_are_kept(lightning):
    options = {
        "trainer": {"max_epochs": -1, "max_steps": 6, "val_check_interval": 4},
        "barrier at batch end": 1,
    }
    result = lightning.check_survives(options, ["batch end", 2, 1, KILL, 2], ["validation", 6, 0, KILL, 6])
    assert [it["cut_short"] for it in events(result, "resumed")] == [True, False]


def test_step_with_two_optimizers_is_undone(lightning):
    trainer = {"strategy": "ddp_find_unused_parameters_true", "accumulate_grad_batches": 1, "max_epochs": 2}
    lightning.check_survives({"two optimizers": True, "trainer": trainer}, ["between updates", 9, 1, KILL, 9])


@pytest.mark.parametrize("average", ["lightning's", "unknown"])
def test_an_average_that_is_swapped_in_is_not_taken_for_the_weights(lightning, average):
    # The average is too large to be copied in each step.
    options = {"average": average, "width": 4096}
    lightning.check_survives(options, ["forward", 6, 0, KILL, 6], ["validation", 8, 1, KILL, 8])


def test_lightning_resumes_from_the_checkpoint_without_instep(lightning, tmp_path):
    options = {"resilient": {"checkpoint_dir": "saved"}, "faults": [["forward", 4, 1, KILL]]}
    lightning.run(options, flags=NO_RESTART, status=1)
    path = tmp_path / "saved/1/step-00000004.pt"
    own = torch.load(tmp_path / "disturbed/own/epoch=0-step=4.ckpt")
    saved = torch.load(path, weights_only=True)
    assert set(own) <= set(saved) and saved["hyper_parameters"] == {"width": 8}
    assert differences(own["optimizer_states"][0]["state"], saved["optimizer_states"][0]["state"]) == []
    assert differences(dict(own["state_dict"]), dict(saved["state_dict"])) == []

    lightning.run({"resilient": None, "ckpt_path": str(path)}, name="stock")
    assert lightning.results("stock")[0]["counts"][:2] == [12, 3]


def test_a_restart_goes_on_from_its_own_step_and_not_from_ckpt_path(lightning, tmp_path):
    lightning.run({"resilient": None, "trainer": {"max_epochs": 1}}, name="first")
    options = {"ckpt_path": str(tmp_path / "first/own/epoch=0-step=4.ckpt"), "calm": True}
    assert resumed_steps(lightning.run(options | {"faults": [["forward", 6, 0, KILL]]})) == [2]
    lightning.check_same()


def test_sharded_strategy_and_bad_arguments_are_refused(tmp_path):
    program = """if True:
        import lightning, pytest
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.strategies import ModelParallelStrategy
        from instep.lightning import Resilient

        for name, value in {"keep": 0, "checkpoint_dir": 3, "undo": "yes", "name": "a/b"}.items():
            with pytest.raises((TypeError, ValueError), match=name):
                Resilient(**{name: value})
        callback = Resilient(checkpoint_dir="saved")
        trainer = lightning.Trainer(accelerator="cpu", strategy=ModelParallelStrategy(), callbacks=[callback])
        with pytest.raises(RuntimeError, match="whole state.* uses ModelParallelStrategy"):
            callback.setup(trainer, BoringModel(), "fit")
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=SECONDS)
