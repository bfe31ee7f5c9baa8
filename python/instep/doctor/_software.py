"""Checks torch, the compiler and the GPUs."""

import contextlib
import json
import os
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from instep.doctor._children import run_python
from instep.doctor._finding import Finding
from instep.launch._compiler import find_compiler
from instep.launch._guard import ensure_guard, guard_is_built
from instep.launch._messages import LaunchError
from instep.launch._torch import find_torch

_REINSTALL = "Install an official wheel: `pip install --force-reinstall torch`."


class Software:
    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit = folder, limit
        self._facts: dict[str, Any] = {}
        self._trouble = ""

    @property
    def gpus(self) -> int:
        return len(self._facts.get("gpus", ()))

    def check_torch(self) -> Finding:
        torch, answers = find_torch(), self._folder / "answers"
        answers.touch()
        ending = run_python(["-m", "instep.doctor._probe", str(answers)], self._folder, self._limit, {})
        for line in answers.read_text().split("\n")[:-1]:
            self._facts |= json.loads(line)
        self._trouble = f"no answer in {self._limit:g} s" if ending.status is None else ending.last_words
        if not self._facts and ending.status is None:
            remedy = "Install torch on a local disk. If it is only slow, give a longer --time-limit."
            return Finding("FAIL", f"importing it takes over {self._limit:g} s", remedy)
        if not self._facts:
            remedy = f"Mend the limits above, if any has failed. Otherwise: {_REINSTALL}"
            return Finding("FAIL", f"{torch.version} cannot be imported: {self._trouble}", remedy)
        if not self._facts["gloo"]:
            return Finding("FAIL", f"{torch.version} has no torch.distributed with Gloo", _REINSTALL)
        return Finding("ok", f"{torch.version}, for Python {sys.version.split()[0]}, in {torch.folder}")

    def check_compiler(self) -> Finding:
        try:
            with _alarm(
                self._limit, f"the compiler gave no answer in {self._limit:g} s; name another in CXX"
            ):
                return Finding("ok", shlex.join(find_compiler(self._folder)))
        except LaunchError as error:
            with contextlib.suppress(LaunchError):
                if guard_is_built():
                    remedy = "The guard is built already, so this matters once torch or instep changes."
                    return Finding("warn", str(error), remedy)
            raise

    @staticmethod
    def check_guard() -> Finding:
        return Finding("ok", f"built, in {ensure_guard().library.parent}")

    def check_gpus(self) -> Finding:
        facts, remedy = self._facts, "See whether `nvidia-smi` works."
        if "gpus" not in facts:
            return Finding("FAIL", f"torch cannot list them: {self._trouble}", remedy)
        if facts["gpus"]:
            text = ", ".join(f"{count} x {name}" for name, count in Counter(facts["gpus"]).items())
            return (
                Finding("ok", text) if facts["nccl"] else Finding("FAIL", f"{text}, but no NCCL", _REINSTALL)
            )
        if not os.path.exists("/dev/nvidiactl"):
            return Finding("ok", "none")
        if not facts["cuda"]:
            remedy = "Install a torch for CUDA; pytorch.org has the command."
            return Finding("warn", "this host has NVIDIA's driver, but this torch is for CPUs only", remedy)
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not facts["complaint"]:
            remedy = "Unset it, or ask the scheduler for a GPU."
            return Finding("warn", f"CUDA_VISIBLE_DEVICES={visible!r} leaves none", remedy)
        remedy += f" Its CUDA version must suit this torch's, which is {facts['cuda']}."
        return Finding("FAIL", f"there is a driver, but torch sees no GPU. {facts['complaint']}", remedy)


@contextlib.contextmanager
def _alarm(seconds: float, complaint: str) -> Iterator[None]:
    def give_up(*_: object) -> NoReturn:
        raise LaunchError(complaint)

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
