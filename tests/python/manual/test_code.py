"""The manual's Python runs as written, between lines that define its names and lines that check it."""

import re
import textwrap

import pytest

from harness import Running
from manual.pages import blocks

BLOCKS = blocks("python") | {
    f"diff in {name}": re.sub(r"^-.*\n|^[+ ]", "", text, flags=re.MULTILINE)
    for name, text in blocks("diff").items()
}

START = """
import logging, os, torch, torch.distributed as dist
from pathlib import Path
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
import instep

os.chdir(Path(__file__).parent)
rank = int(os.environ["RANK"])
dataset = [(row, row.sum(0, keepdim=True)) for row in torch.linspace(-1, 1, 64).reshape(16, 4)]
loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, rank))
criterion = torch.nn.MSELoss()

def Network():
    return torch.nn.Linear(4, 1)
"""
MODEL = """
dist.init_process_group("gloo")
model = DDP(Network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
SAVED = """
job = instep.Job({"model": model}, checkpoint_dir="checkpoints")
for _ in job.batches(range(123)):
    with job.step():
        pass
trained = model.state_dict()
"""

# For each block: the lines before it, and those after it.
SETTINGS = {
    "README 1": (MODEL, "assert job.step_count == 40"),
    "diff in job 1": (
        "def validate(model): return float(scheduler.last_epoch < 2)",
        "assert job.step_count == 8",
    ),
    "loader 1": ("dist.init_process_group('gloo')", "assert [len(inputs) for inputs, _ in loader] == [8]"),
    "loader 2": (
        "loader, rest = instep.DataLoader(range(4)), []; next(begun := iter(loader))",
        "    rest.append(batch.item())\nassert rest == [1, 2, 3]",
    ),
    "recovery 1": (MODEL + "best = {'loss': 1.0}", "assert Path(job.save('best')).exists()"),
    "recovery 2": (
        MODEL
        + "from unittest.mock import Mock; SummaryWriter = wandb = Mock(); job = instep.Job({'m': model})",
        "assert rank == 1 or wandb.init.call_args.kwargs['id'] == job.id",
    ),
    "recovery 3": (
        MODEL + SAVED + "job.save(); job.save('waited-for'); model = Network()",
        "assert model.weight.equal(trained['module.weight'])",
    ),
    "recovery 4": (
        "from torch.distributed.fsdp import fully_shard; dist.init_process_group('gloo')\n"
        "model = fully_shard(Network(), mesh=dist.init_device_mesh('cpu', (2,)))"
        + SAVED
        + "job.save(); job.save('waited-for'); model = Network()",
        "assert state['model']['weight'].equal(trained['weight'].full_tensor())",
    ),
    "watching 1": (
        MODEL + "logging.root.handlers.clear()",
        SAVED + "job.save('best'); assert rank == 1 or 'INFO:instep:' in Path('rank-0.log').read_text()",
    ),
}
FRAMEWORK_SETTINGS = {
    "frameworks 1": (
        """
        from accelerate import Accelerator
        accelerator, loader = Accelerator(cpu=True), DataLoader(dataset, 2)
        optimizer = torch.optim.SGD((model := Network()).parameters(), lr=0.1)
        """,
        "assert job.step_count == 12",
    ),
    "diff in callbacks 1": (
        """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return criterion(self.network(batch[0]), batch[1])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        (model := Model()).network = Network()
        """,
        "assert trainer.global_step == 12",
    ),
    "diff in callbacks 2": (
        """
        import transformers
        sizes = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(sizes)
        arguments = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo")
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
        """,
        "assert trainer.state.global_step == 6",
    ),
}
WHOLE_PROGRAM = "spawn 1"
# Written in the background, so they are sure to be there only when the run has ended.
CHECKPOINTS = {"README 1": "checkpoints/1/step-00000040.pt"}


def check(run, script, name, setting):
    before, after = setting
    program = "\n".join([START, textwrap.dedent(before), BLOCKS[name], after, "print('checked')"])
    train = script(program)
    result = run("--nproc-per-node", 2, "--max-restarts", 0, train)
    assert (result.status, result.stdout.count("checked")) == (0, 2), result.stderr
    assert "instep: warning" not in result.stderr
    if name in CHECKPOINTS:
        assert (train.parent / CHECKPOINTS[name]).exists()


def test_every_block_is_run():
    assert set(BLOCKS) == {*SETTINGS, *FRAMEWORK_SETTINGS, WHOLE_PROGRAM}


@pytest.mark.parametrize("name", SETTINGS)
def test_block_does_what_its_page_says(run, script, name):
    check(run, script, name, SETTINGS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORK_SETTINGS)
def test_block_trains_under_its_framework(instep, script, name):
    check(lambda *words: instep("run", *words, timeout=200), script, name, FRAMEWORK_SETTINGS[name])


@pytest.mark.slow
def test_program_that_spawns_prints_each_ranks_result(guard, script, tmp_path):
    result = Running(tmp_path, program=[str(script(BLOCKS[WHOLE_PROGRAM]))]).wait(200)
    assert result.stdout == "[tensor(0.1000), tensor(0.1000)]\n[tensor(0.0100), tensor(0.0100)]\n"
