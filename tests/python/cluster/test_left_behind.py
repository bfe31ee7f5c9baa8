"""A host that was frozen leaves a lock, and later a save, which must not mislead the others."""

import pytest

from harness import eventually

from . import training

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def start(hosts, count, *flags, **options):
    hosts.write(training.SCRIPT)
    command = "train.py", hosts.shared / "stop"
    return hosts.start(count, "--host-timeout", 5, *flags, command=command, **options)


@pytest.mark.parametrize("is_shared", [True, False])
def test_its_late_save_is_not_resumed_after_the_job_has_finished(hosts, is_shared):
    flags = "--run-dir", hosts.shared / "run" if is_shared else "run"
    coordinator, frozen = start(hosts, 2, *flags, nnodes="1:2")
    frozen.wait_for("step 5 of 2 ranks", timeout=150)
    frozen.freeze()
    coordinator.wait_for(" of 1 ranks", timeout=150)
    (hosts.shared / "stop").touch()
    assert coordinator.wait(90).status == 0
    frozen.thaw()
    assert frozen.wait(90).status == 1
    assert list((hosts.shared if is_shared else frozen.folder).glob("run/state/*/*/step-*.pt"))

    start(hosts, 2, *flags)
    for result in hosts.wait():
        assert (result.status, training.beginnings(result.stdout)) == (0, [0]), result.stderr


def test_its_lock_does_not_end_the_job(hosts):
    (coordinator,) = start(hosts, 1, nnodes="2:3", env={"CHECKPOINTS": "own"})
    both = [hosts.add(env={"CHECKPOINTS": hosts.shared / "saved"}) for _ in range(2)]
    eventually(lambda: all("of 3 ranks" in it.stdout for it in both), timeout=150)
    keeper, other = both if "rank 1 of 3" in both[0].stdout else both[::-1]
    keeper.freeze()
    began = len(training.beginnings(other.stdout))
    eventually(lambda: len(training.beginnings(other.stdout)) > began or other.process.poll(), timeout=150)
    (hosts.shared / "stop").touch()
    assert [host.wait(90).status for host in (coordinator, other)] == [0, 0], other.stderr
