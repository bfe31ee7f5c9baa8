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


@pytest.mark.parametrize(
    ("option", "cause"),
    [("forgets", "resume_from_checkpoint=resilient.checkpoint(trainer)"), ("shards", "the whole state")],
)
def test_what_could_not_resume_is_refused(transformers, option, cause):
    result = transformers.run({option: True}, status=1)
    assert cause in " ".join(result.stderr.split()) and not transformers.results("disturbed")
