"""Runs one side's tests, each in a fork of this process, since importing the suite is slow.

run.py starts it, plainly or under `instep watch`. It goes on after the last test in its results file.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import outcomes
import suite
from outcomes import Outcome
from processes import die_with_parent

TIME_LIMIT = 90  # above the suite's own timeout for a group, whose error says more
JUDGE_DELAY = 1  # a verdict on failed ranks may follow their end


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=Path)
    options = parser.parse_args()
    results = options.folder / "results.jsonl"
    wanted = json.loads((options.folder / "wanted.json").read_text())
    done = outcomes.load(results)
    verdicts_seen = 0
    gc.freeze()  # or each fork would copy every page in its first collection
    for name in suite.names():
        if name in done or not outcomes.is_wanted(name, **wanted):
            continue
        if reason := suite.reason_to_skip(name):
            outcomes.append(results, Outcome(name, "skipped", reason))
            continue
        # This line stands if the supervisor stops the whole command.
        outcomes.append(results, Outcome(name, "failed", "the test runner was stopped during this test"))
        outcome = run_apart(name, options.folder / f"{name}.log")
        if options.events:
            time.sleep(JUDGE_DELAY if outcome.status == "failed" else 0)
            outcome.verdicts = outcomes.verdicts_in(options.events)[verdicts_seen:]
            verdicts_seen += len(outcome.verdicts)
        outcomes.append(results, outcome)
        print(f"  {outcome.status:<8}{outcome.seconds:5.1f} s  {name}", flush=True)
    (options.folder / "finished").touch()
    gc.unfreeze()  # or extension modules report leaks at exit


def run_apart(name: str, log: Path) -> Outcome:
    started = time.monotonic()
    answers, answer = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, answers:
        child = multiprocessing.get_context("fork").Process(
            target=run_here, args=(name, log, scratch, answer)
        )
        child.start()
        answer.close()
        try:
            if answers.poll(TIME_LIMIT):
                outcome = Outcome(name, *answers.recv())
            else:
                outcome = Outcome(name, "failed", f"no result after {TIME_LIMIT} s")
        except EOFError:
            outcome = Outcome(name, "failed", "the test's process died")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()
    outcome.seconds = round(time.monotonic() - started, 2)
    return outcome


def run_here(name: str, log: Path, scratch: str, answer: Connection) -> None:
    os.setpgid(0, 0)
    die_with_parent()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(scratch)
    tempfile.tempdir = scratch
    answer.send(suite.run(name, Path(scratch)))


if __name__ == "__main__":
    main()
