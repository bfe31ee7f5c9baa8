"""A Job that is told to end finishes its step, saves, and goes on from there the next time."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from .trainee import Trainee, differences

PROGRAM = """
    import pickle, sys, time, torch.multiprocessing as mp
    from resuming.trainee import Trainee

    class Slow(Trainee):
        def reach(self, place):
            super().reach(place)
            if self.rank == 0 and (place, self.steps()) == (sys.argv[1], 4 + (place == "forward")):
                print("ready", flush=True)
                time.sleep(float(sys.argv[2]))

    if __name__ == "__main__":
        Slow(job={"checkpoint_dir": "saved"}, loader={"num_workers": 1})()
"""
TESTS = {"PYTHONPATH": Path(__file__).parent.parent}


def check_goes_on(launch, tmp_path, step):
    (newest,) = (tmp_path / "saved/1").glob("*.pt")
    assert torch.load(newest, weights_only=True)["job"]["step"] == step
    loader = {"num_workers": 1}
    resumed = launch(Trainee(job={"checkpoint_dir": tmp_path / "saved"}, loader=loader))
    assert (
        differences(
            [it[0] for it in resumed.results], [it[0] for it in launch(Trainee(loader=loader)).results]
        )
        == []
    )


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGUSR1, signal.SIGINT))],
)
def test_signal_finishes_the_step_saves_and_exits(start_instep, script, launch, tmp_path, number):
    running = start_instep("run", "--nproc-per-node", 2, script(PROGRAM), "forward", 1, env=TESTS)
    running.wait_for("ready")
    running.process.send_signal(number)
    result = running.wait()
    assert (result.status, result.verdict) == (128 + number, None), result.stderr
    assert "stopped after step 6" in result.stderr and "Traceback" not in result.stderr
    check_goes_on(launch, tmp_path, 6)


def test_signal_in_a_long_validation_still_saves(start_instep, script, launch, tmp_path):
    flags = ("--nproc-per-node", 2, "--shutdown-timeout", 6)
    running = start_instep("run", *flags, script(PROGRAM), "validation", 1000, env=TESTS)
    running.wait_for("ready")
    running.process.send_signal(signal.SIGTERM)
    assert running.wait().status == 128 + signal.SIGTERM
    check_goes_on(launch, tmp_path, 4)


def test_under_watch_survivors_save_and_the_command_is_not_run_again(instep, script, launch, tmp_path):
    path = script("""
        import os, torch.multiprocessing as mp
        from resuming.trainee import Trainee
        from verdicts import free_port

        def main(rank):
            os.environ["RANK"] = str(rank)
            faults = [(1, "backward", 6, "SIGKILL")]
            Trainee(faults, job={"checkpoint_dir": "saved"}, loader={"num_workers": 1})()

        os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
        mp.start_processes(main, nprocs=2, start_method="fork")
    """)
    result = instep("watch", sys.executable, path, env=TESTS | {"OMP_NUM_THREADS": "1"})
    assert (result.status, result.verdict["kind"]) == (1, "killed"), result.stderr
    assert "starting again" not in result.stderr
    check_goes_on(launch, tmp_path, 6)


@pytest.mark.parametrize("handler", ["instep's", pytest.param("the program's", marks=pytest.mark.slow)])
def test_signal_does_not_break_off_a_hand_over_at_exit(instep, script, tmp_path, handler):
    path = script("""
        import atexit, os, signal, sys, torch, instep

        class Signalling(torch.nn.Linear):
            def state_dict(self, *args, **options):
                if is_ending:
                    os.kill(os.getpid(), signal.SIGTERM)
                    print("signalled")
                return super().state_dict(*args, **options)

        is_ending = False
        if sys.argv[1] != "instep's":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        job = instep.Job({"model": Signalling(1, 1)}, checkpoint_dir="saved")
        atexit.register(lambda: globals().update(is_ending=True))
        for index in (batches := job.batches(range(9))):
            if index == 3:
                sys.exit()
            with job.step():
                pass
    """)
    result = instep("run", path, handler)
    assert (result.status, result.stdout.split()[0]) == (0, "signalled"), result.stderr
    (newest,) = (tmp_path / "saved/1").glob("*.pt")
    assert torch.load(newest, weights_only=True)["job"]["step"] == 3
