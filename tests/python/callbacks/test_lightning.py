"""instep.lightning.Resilient under the real Trainer."""

import re
import subprocess
import sys

import pytest
import torch

from callbacks.runs import KILL, NO_RESTART, SECONDS, WATCH, events, resumed_steps
from resuming.trainee import differences

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]
ONE_RANK = ("--nproc-per-node", 1)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_lose_no_step(lightning, strategy):
    faults = ["forward", 2, 1, KILL, 2], ["backward", 6, 0, KILL, 6]
    lightning.run_calm({})
    lightning.check_survives({"trainer": {"strategy": strategy}, "calm": False}, *faults, launcher=WATCH)


@pytest.mark.parametrize("data", ["workers", "stream", "stateful", "stateful stream", "instep"])
def test_each_batch_is_trained_once(lightning, data):
    lightning.check_survives({"data": data}, ["forward", 6, 0, KILL, 6], ["validation", 8, 1, KILL, 8])


def test_a_sampler_that_lightning_wraps_draws_the_same_after_a_hook_has_drawn(lightning):
    faults = ["forward", 2, 0, KILL, 2], ["forward", 6, 1, KILL, 6]
    lightning.check_survives({"data": "weighted", "model": "habits"}, *faults)


@pytest.mark.parametrize("data", ["stock", "stateful"])
def test_one_rank_shuffles_as_it_would_have(lightning, data):
    faults = ["forward", 2, 0, "raise", 2], ["forward", 9, 0, "raise", 9]
    options = {"data": data, "trainer": {"strategy": "auto"}}
    lightning.check_survives(options, *faults, flags=ONE_RANK)


def test_validations_within_an_epoch_and_after_max_steps_are_kept(lightning):
    options = {
        "trainer": {"max_epochs": -1, "max_steps": 6, "val_check_interval": 4},
        "barrier at batch end": 1,
    }
    result = lightning.check_survives(options, ["batch end", 2, 1, KILL, 2], ["validation", 6, 0, KILL, 6])
    assert [it["cut_short"] for it in events(result, "resumed")] == [True, False]


def test_step_with_two_optimizers_is_undone(lightning):
    trainer = {"strategy": "ddp_find_unused_parameters_true", "accumulate_grad_batches": 1, "max_epochs": 2}
    options = {"model": "two optimizers", "trainer": trainer}
    lightning.check_survives(options, ["between updates", 9, 1, KILL, 9])


def test_manual_step_that_logs_after_its_update_is_undone(lightning):
    options = {"model": "manual", "trainer": {"accumulate_grad_batches": 1, "max_epochs": 1}}
    lightning.check_survives(options, ["after update", 3, 1, KILL, 3])


def test_what_a_module_keeps_in_attributes_is_there_again(lightning):
    faults = ["forward", 6, 0, KILL, 6], ["forward", 10, 0, KILL, 10], ["validation", 16, 1, KILL, 16]
    lightning.check_survives({"model": "habits", "trainer": {"max_epochs": 4}}, *faults)
    assert {"mean", "stacked"} <= set(lightning.results("disturbed")[0]["metrics"])


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_hooks_that_run_again_change_nothing_that_was_saved(lightning, precision):
    trainer = {"strategy": "auto", "limit_train_batches": 8, "max_epochs": 4, "precision": precision}
    options = {"model": "hooks", "callbacks": ["tally", "moved"], "trainer": trainer}
    faults = ["forward", 2, 0, "raise", 2], ["forward", 10, 0, "raise", 10], ["forward", 14, 0, "raise", 14]
    lightning.check_survives(options, *faults, flags=ONE_RANK)


@pytest.mark.parametrize("variant", ["plain", "bare", "saves last", "among weights"])
def test_what_a_start_hook_resets_is_loaded_again_and_its_warm_up_is_no_step(lightning, variant):
    options = {"model": "forgetful", variant: True, "data": "stateful stream"}
    lightning.check_survives(options, ["forward", 6, 0, KILL, 6])


@pytest.mark.parametrize("variant", ["plain", "fills gaps"])
def test_weights_that_the_checkpoint_leaves_out_come_from_the_donor(lightning, variant):
    lightning.check_survives({"model": "student", variant: True}, ["forward", 6, 0, KILL, 6])


def test_an_optimizer_step_that_passes_lightnings_wrapper_by_is_a_step(lightning):
    faults = ["forward", 2, 0, KILL, 2], ["backward", 6, 1, KILL, 6], ["backward", 10, 0, KILL, 10]
    lightning.check_survives({"model": "bare step"}, *faults)


def test_loaders_are_made_again_in_the_epochs_in_which_they_would_have_been(lightning):
    options = {"data": "by epoch", "trainer": {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5}}
    faults = ["forward", 6, 0, KILL, 6], ["forward", 9, 1, KILL, 9], ["validation", 16, 1, KILL, 16]
    lightning.check_survives(options, *faults)


@pytest.mark.parametrize("callback", ["thaw", "swa"])
def test_callbacks_that_act_when_an_epoch_starts_go_on(lightning, callback):
    trainer = {"strategy": "auto", "limit_train_batches": 8, "max_epochs": 4}
    options = {"model": "one scheduler", "callbacks": [callback], "trainer": trainer}
    faults = ["forward", 5, 0, "raise", 5], ["forward", 6, 0, "raise", 6], ["forward", 10, 0, "raise", 10]
    lightning.check_survives(options, *faults, flags=ONE_RANK)


def test_best_checkpoint_stays_the_best_when_the_logger_takes_a_new_folder(lightning):
    options = {"logger": True, "saving": {"monitor": "age", "save_last": True}}
    result = lightning.run(options | {"faults": [["forward", 6, 0, KILL]]})
    assert resumed_steps(result) == [6] and "won't be reloaded" not in result.stderr
    for ending in lightning.results("disturbed"):
        assert (ending["best"], ending["has_best"]) == ("epoch=0-step=4.ckpt", True)


def test_checkpoints_by_step_are_written_once_each(lightning):
    faults = ["forward", 3, 1, KILL, 3], ["saving", 6, 0, KILL, 6], ["saved", 9, 0, KILL, 9]
    options = {"saving": {"every_n_train_steps": 3, "save_top_k": -1, "save_last": True}}
    lightning.check_survives(options, *faults, ["saving", 12, 0, KILL, 12])


def test_a_second_fit_of_one_trainer_goes_on(lightning):
    result = lightning.run({"calm": True, "fits again": True, "faults": [["validation", 16, 1, KILL]]})
    assert resumed_steps(result) == [12, 4]
    lightning.check_same()


@pytest.mark.parametrize(
    ("callback", "cause"), [("odd", "['Odd']['seen'] is of type"), ("rate finder", "Use a Tuner")]
)
def test_callbacks_that_could_not_resume_are_refused(lightning, callback, cause):
    result = lightning.run({"callbacks": [callback]}, status=1)
    assert cause in " ".join(result.stderr.split()) and not lightning.results("disturbed")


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


@pytest.mark.parametrize(
    ("options", "ranks"), [({}, 2), ({"data": "workers"}, 2), ({"model": "habits", "strategy": "auto"}, 1)]
)
def test_a_restart_goes_on_from_its_own_step_and_not_from_ckpt_path(lightning, tmp_path, options, ranks):
    trainer = {"strategy": options.get("strategy", "ddp"), "limit_train_batches": 7, "max_epochs": 4}
    flags = ("--nproc-per-node", ranks)
    first = options | {"resilient": None, "trainer": trainer | {"max_epochs": 1}}
    lightning.run(first, name="first", flags=flags)
    options = options | {"ckpt_path": str(tmp_path / "first/own/epoch=0-step=4.ckpt"), "trainer": trainer}
    faults = ["forward", 5, 0, "raise", 1], ["forward", 6, 0, "raise", 2], ["forward", 10, 0, "raise", 6]
    lightning.check_survives(options, *faults, flags=flags)


def test_the_file_that_ckpt_path_names_is_not_pruned_after_a_restart(lightning, tmp_path):
    lightning.run({"resilient": None, "saving": {}, "trainer": {"max_epochs": 1}})
    path = tmp_path / "disturbed/own/epoch=0-step=4.ckpt"
    lightning.run({"ckpt_path": str(path), "saving": {}, "faults": [["forward", 6, 0, KILL]]})
    assert sorted(it.name for it in path.parent.iterdir()) == [path.name, "epoch=2-step=12.ckpt"]


def test_without_instep_it_warns_or_resumes_from_its_checkpoints(tmp_path):
    program = """if True:
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.tuner import Tuner
        from instep.lightning import Resilient

        saved = {"checkpoint_dir": "saved", "name": "a"}
        for steps, batches, options in (2, 9, {}), (3, 9, saved), (5, 8, saved):
            model = BoringModel()
            model.lr, model.on_train_batch_start = 0.1, lambda _, index: print("batch", index)
            quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
            limits = {"max_steps": steps, "limit_train_batches": batches}
            trainer = lightning.Trainer(callbacks=[Resilient(**options)], **limits, **quiet)
            if steps == 3:
                Tuner(trainer).lr_find(model, num_training=1, update_attr=False)
            trainer.fit(model)
    """
    command = [sys.executable, "-c", program]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS)
    assert re.findall(r"batch (\d)", run.stdout) == list("01" + "0" + "012" + "34"), run.stderr
    assert run.stderr.count("Resilient does nothing here") == 1 and "another length" in run.stderr
    assert "Job a ended at step 5: 0 skips" in run.stderr


def test_state_that_is_loaded_again_goes_to_the_devices_of_what_it_replaces(tmp_path):
    program = """if True:
        import torch
        from instep.trainers._lightning_undoing import _placed_like

        saved, moved = torch.ones(1), torch.ones(1, device="meta")
        placed = _placed_like({"a": [saved, saved], "b": saved, "c": 1}, {"a": [moved], "b": saved, "c": 2})
        assert [it.is_meta for it in (*placed["a"], placed["b"])] == [True, False, False] and placed["c"] == 1
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=SECONDS)


def test_count_of_steps_is_kept_apart_from_an_optimizer_on_a_device(tmp_path):
    program = """if True:
        import torch
        from instep.trainers._lightning_undoing import _apart_from_optimizers

        state = {"step": torch.ones(()), "exp_avg": torch.ones(2)}
        [kept] = _apart_from_optimizers([{"state": {0: state}}], torch.device("cuda"))
        state["step"].zero_()
        assert kept["state"][0]["step"] == 1 and kept["state"][0]["exp_avg"] is state["exp_avg"]
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=SECONDS)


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
