"""Sends SIGKILL and SIGSTOP to running jobs at seeded random moments. Each must end as an undisturbed one."""

import argparse
import collections
import contextlib
import dataclasses
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import instep
from resuming.trainee import Trainee, differences

SIGNALS_IN_A_JOB = 10
SECONDS_FOR_AN_ATTEMPT = 120


def events_of(run_dir):
    with contextlib.suppress(FileNotFoundError):
        return [
            json.loads(line)
            for line in (run_dir / "events.jsonl").read_text().rpartition("\n")[0].splitlines()
        ]
    return []


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def disturb(running, run_dir, chance, signals):
    """One in each attempt, since two deaths at once may leave no donor. Returns them by attempt."""
    last_hit, hasty, hits = -1, False, {}
    for sent in range(signals):
        # Most come once the attempt has made progress, or the job would rightly give up.
        hasty = sent > 0 and not hasty and chance.random() < 0.2
        attempt, deadline = last_hit, time.monotonic() + SECONDS_FOR_AN_ATTEMPT
        while attempt == last_hit or not (hasty or (run_dir / f"trained-{attempt}").exists()):
            if running.join(0.005):
                return hits
            assert time.monotonic() < deadline, f"the job hangs after {hits}"
            launched = [event for event in events_of(run_dir) if event["event"] == "launched"]
            attempt = len(launched) - 1
        time.sleep(chance.uniform(0, 0.15))
        number = signal.SIGSTOP if not hasty and chance.random() < 0.15 else signal.SIGKILL
        with contextlib.suppress(ProcessLookupError):
            os.kill(chance.choice(launched[attempt]["pids"]), number)
            hits[attempt] = number
        last_hit = attempt
    assert running.join(SECONDS_FOR_AN_ATTEMPT), f"the job hangs after {hits}"
    return hits


@dataclasses.dataclass
class Marking(Trainee):
    """Leaves a file once this attempt has committed two steps."""

    run_dir: Path | None = None

    def reach(self, place):
        if place == "restored":
            self.first_step = self.steps()
        elif self.run_dir and place == "after_step" and self.steps() == self.first_step + 2:
            (self.run_dir / f"trained-{self.attempt}").touch()


def run_job(seed, folder, most=SIGNALS_IN_A_JOB, backend="gloo"):
    """Counts the signals that cost a restart, by name. One may come as its rank ends anyway."""
    chance = random.Random(seed)
    ranks, run_dir = chance.randint(2, 4), folder / f"run{seed}"
    calm = Marking(
        epochs=4 * most,
        uneven=chance.choice([0, 0, 1, -1]),
        undo=chance.random() < 0.2,
        averages=False,
        backend=backend,
    )
    saving = (
        {"checkpoint_dir": folder / f"saved{seed}", "checkpoint_every": 0.1} if chance.random() < 0.5 else {}
    )
    disturbed = dataclasses.replace(calm, seconds_a_step=0.005, job=saving, run_dir=run_dir)
    options = {"nprocs": ranks, "no_freeze": True}
    expected = instep.spawn(calm, **options, run_dir=folder / "calm")
    running = instep.spawn(disturbed, **options, run_dir=run_dir, stall_timeout=3, join=False, daemon=True)
    hits = disturb(running, run_dir, chance, most)
    results, events = running.results(), events_of(run_dir)
    found = differences([it[0] for it in results], [it[0] for it in expected])
    assert not found, f"the result differs in {found}"
    for result, _, _ in results:
        times_trained = collections.Counter(result["state"]["own"]["trained"])
        assert set(times_trained.values()) == {calm.epochs}, "a sample is not committed once in each epoch"
    complaints = [event for event in events if event["event"] in ("steps_lost", "warning")]
    assert not complaints, complaints
    assert not [
        pid for event in events if event["event"] == "launched" for pid in event["pids"] if is_alive(pid)
    ]
    assert not list(folder.glob("**/*.unfinished")) and not (run_dir / "state").exists()
    failed = range(sum(event["event"] == "restarting" for event in events))
    assert hits.keys() >= set(failed), "an attempt failed that had no signal"
    return collections.Counter(hits[attempt].name for attempt in failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which no further job starts")
    parser.add_argument("--backend", choices=["gloo", "nccl", "nccl_like", "nccl_like_gpu"], default="gloo")
    arguments = parser.parse_args()
    survived, seed = collections.Counter(), arguments.first_seed
    deadline = time.monotonic() + arguments.seconds
    while survived.total() < arguments.signals and time.monotonic() < deadline:
        folder = Path(tempfile.mkdtemp(prefix="instep-soak-"))
        try:
            survived += run_job(seed, folder, backend=arguments.backend)
        except Exception as error:
            error.add_note(f"Seed {seed} has failed. Its runs are kept in {folder}.")
            raise
        shutil.rmtree(folder)
        kills, stops = survived["SIGKILL"], survived["SIGSTOP"]
        print(f"seed {seed}: the same bits; {kills} kills and {stops} stops so far", flush=True)
        seed += 1


if __name__ == "__main__":
    sys.exit(main())
