"""instep.transformers.Resilient under the real Trainer."""

import pytest

from callbacks.runs import KILL, SECONDS, WATCH, resumed_steps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]


def test_ranks_that_torchrun_starts_lose_no_step(transformers):
    launcher = (*WATCH, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    transformers.check_survives({}, ["backward", 6, 0, KILL, 6], launcher=launcher)


def test_evaluations_by_step_steer_the_rate_and_find_the_best_model(transformers):
    arguments = {
        "max_steps": 10,
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "eval_on_start": True,
        "load_best_model_at_end": True,
        "restore_callback_states_from_checkpoint": False,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.99, "factor": 0.7},
        "train_sampling_strategy": "group_by_length",
    }
    faults = ["forward", 4, 1, KILL, 4], ["validation", 6, 0, KILL, 6], ["validation", 10, 1, KILL, 10]
    transformers.check_survives({"arguments": arguments}, *faults)


def test_a_later_launch_with_more_epochs_goes_on(transformers):
    options = {"resilient": {"checkpoint_dir": "saved"}, "arguments": {"lr_scheduler_type": "constant"}}
    transformers.run(options | {"arguments": options["arguments"] | {"num_train_epochs": 1}})
    assert resumed_steps(transformers.run(options | {"calm": True})) == [4]
    transformers.check_same()


def test_a_stream_that_has_run_out_before_goes_on_at_its_batch(transformers):
    faults = ["forward", 6, 0, KILL, 6], ["validation", 8, 1, KILL, 8], ["update", 9, 1, KILL, 10]
    transformers.check_survives({"stream": True, "arguments": {"max_steps": 11}}, *faults)


def test_an_epoch_that_was_cut_short_does_not_move_the_place(transformers):
    faults = ["epoch end", 2, 0, KILL, 2], ["forward", 5, 1, KILL, 5]
    transformers.check_survives({"cuts epoch at": 2}, *faults)


def test_hooks_that_begin_an_epoch_again_find_what_they_found_and_change_nothing_saved(transformers):
    faults = ["forward", 2, 0, KILL, 2], ["validation", 4, 1, KILL, 4], ["forward", 6, 1, KILL, 6]
    faults += ["forward", 7, 0, KILL, 7], ["forward", 10, 0, KILL, 10], ["validation", 12, 1, KILL, 12]
    options = {"curriculum": True, "arguments": {"ddp_find_unused_parameters": True}}
    transformers.check_survives(options, *faults)


@pytest.mark.parametrize("step", [4, 5])
def test_a_restart_goes_on_from_its_own_step_and_not_from_the_users_checkpoint(transformers, tmp_path, step):
    order = {"train_sampling_strategy": "group_by_length"}
    saving = {"save_strategy": "steps", "save_steps": step}
    transformers.run({"resilient": None, "arguments": order | saving}, name="first")
    options = {"ckpt_path": str(tmp_path / f"first/own/checkpoint-{step}"), "arguments": order}
    transformers.check_survives(options, ["forward", 7, 0, KILL, 7 - step], ["forward", 9, 1, KILL, 9 - step])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"forgets": True}, "resume_from_checkpoint=resilient.checkpoint(trainer)"),
        ({"own loop": True}, "has a loop of its own"),
        ({"shards": True}, "the whole state"),
        ({"arguments": {"optim": "galore_adamw_layerwise"}}, "updates during the backward pass"),
    ],
)
def test_what_could_not_resume_is_refused(transformers, options, cause):
    result = transformers.run(options, status=1)
    assert cause in " ".join(result.stderr.split()) and not transformers.results("disturbed")
