"""How each program is started, and the faults that are planted in it."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from verdicts import free_port

PROGRAMS = Path(__file__).with_name("programs")


def command(launcher, *words):
    """What follows `python`, for a program and its arguments."""
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    # Without --multi_gpu, Accelerate leaves the start of several CPU ranks to MPI.
    accelerate = ("launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port())
    watch = ("-m", "instep", "watch", sys.executable)
    return {
        "torchrun": (*torchrun, *words),
        "run": ("-m", "instep", "run", "--nproc-per-node", 2, *words),
        "watch-torchrun": (*watch, *torchrun, *words),
        "watch-python": (*watch, *words),
        "watch-ddp_spawn": (*watch, *words, "ddp_spawn"),
        "watch-accelerate": (*watch, "-m", "accelerate.commands.accelerate_cli", *accelerate, *words),
    }[launcher]


@dataclass(frozen=True)
class Fault:
    program: str
    edit: tuple[str, str]  # some of its text, and what that becomes
    lines: tuple[str, ...]  # a part of each rank's line in the verdict; one that has exited has none
    hint: str
    kind: str = "mismatch"
    culprits: tuple[int, ...] = ()

    def plant(self, folder):
        """Writes the faulty program, with the comments that `check_verdict` reads."""
        folder.mkdir(exist_ok=True)
        shutil.copy(PROGRAMS / "common.py", folder)
        text = (PROGRAMS / f"{self.program}.py").read_text()
        assert text.count(self.edit[0]) == 1
        lines = text.replace(*self.edit).splitlines()
        for rank, part in enumerate(self.lines):
            (index,) = [index for index, line in enumerate(lines) if part in line]
            lines[index] += f"  # rank {rank} is here"
        (path := folder / f"{self.program}.py").write_text("\n".join(lines))
        return path


def alone(program, statement, other, hint, condition="dist.get_rank() == 0"):
    """Only rank 0 runs the statement, and rank 1 gets as far as `other`."""
    return Fault(program, (statement, f"if {condition}: {statement}"), (statement, other), hint)


FAULTS = {
    "sync_dist": alone(
        "lightning_trainer",
        'self.log("loss"',
        "trainer.fit(",
        "sync the same metrics",
        "self.global_rank == 0",
    ),
    "fabric.save": alone(
        "lightning_fabric", "fabric.save(", "fabric.backward(", "only one writes", "fabric.is_global_zero"
    ),
    "gather": alone(
        "accelerate_loop",
        "losses.append(",
        "loss = ",
        "only one rank logs",
        "accelerator.is_main_process",
    ),
    "trainer.evaluate": Fault(
        "transformers_trainer",
        ("trainer.evaluate(metric", "if trainer.is_world_process_zero(): trainer.evaluate(metric"),
        ("trainer.evaluate(metric",),
        "evaluation communicates",
        "left",
        (1,),
    ),
    "compiled call": alone("compiled", "losses.append(", "loss.backward(", "only one rank logs"),
    "full state dict": alone("fsdp2", "weights = ", "dist.barrier(", "gathering a state dict"),
    "full_tensor": alone("tensor_parallel", "weights = ", "loss = ", "full_tensor()"),
    "dcp.save": alone("checkpoint", "dcp.save(", "loss = ", "only one writes"),
    "dcp.async_save": alone("checkpoint", "saves.append(", "dist.barrier(", "only one writes"),
    "stage skips a batch": Fault(
        "pipeline",
        ("schedule.step(inputs", "if inputs.mean() > 0: schedule.step(inputs"),
        ("dist.barrier(", "schedule.step(target"),
        "step equally often",
    ),
    "unequal microbatches": Fault(
        "pipeline",
        ("n_microbatches=4", "n_microbatches=4 - 2 * rank"),
        ("schedule.step(inputs", "schedule.step(target"),
        "",
        "exception",
        (1,),
    ),
}
