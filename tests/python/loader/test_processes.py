"""The loader in programs of their own: under tight limits, with each start method, and as they end."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import harness
import instep

from . import samples
from .conftest import workers

SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
TESTS = {"PYTHONPATH": Path(__file__).parent.parent}

KEEPS_ALL = """
import resource, torch, instep

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
rows = torch.arange(10_000 * 8).view(-1, 4)
kept = list(instep.DataLoader(torch.utils.data.TensorDataset(rows, -rows), 2, num_workers=2))
assert len(kept) == 10_000 and torch.equal(torch.cat([batch[0] for batch in kept]), rows)
one_of_each_epoch = [next(iter(instep.DataLoader(rows, num_workers=2))) for _ in range(20)]
assert all(torch.equal(batch, rows[:1]) for batch in one_of_each_epoch)

images = torch.arange(16.0).view(-1, 1).expand(-1, 2**19)
for collate in (None, torch.stack):
    batches = list(instep.DataLoader(images, 4, num_workers=2, collate_fn=collate))
    assert torch.equal(torch.cat(batches), images)
"""


def run(tmp_path, text, **options):
    return harness.Running(tmp_path, harness.write_script(tmp_path, text), program=(), env=TESTS, **options)


def test_ten_thousand_batches_are_kept_with_64_descriptors(tmp_path):
    result = run(tmp_path, KEEPS_ALL).wait()
    assert (result.status, result.stderr) == (0, "")


def test_large_batches_need_no_room_in_dev_shm(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"], check=False).returncode != 0:
        pytest.skip("this machine gives no mount namespace")
    inner = harness.write_script(tmp_path, KEEPS_ALL, "inner.py")
    result = run(
        tmp_path, f"import os; os.execvp('unshare', {[*SMALL_SHM, sys.executable, str(inner)]})"
    ).wait()
    assert (result.status, result.stderr) == (0, "")


def test_every_start_method_gives_the_same_batches_through_a_kill(tmp_path):
    text = """
        import multiprocessing, os, pathlib, torch, instep
        from loader import samples

        class Dying(samples.Augmented):
            def __getitem__(self, index):
                if index == 5 and self.deaths.value:
                    self.deaths.value -= 1
                    samples.misbehave("segfault")
                return super().__getitem__(index)

        def batches(method, deaths):
            torch.manual_seed(0)
            dataset = Dying(8)
            dataset.deaths = multiprocessing.RawValue("i", deaths)
            return list(instep.DataLoader(dataset, 2, True, num_workers=1, multiprocessing_context=method))

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["instep.loader._loader"])
            for method, deaths in (("spawn", 0), ("forkserver", 1)):
                samples.assert_same(batches(method, deaths), batches("fork", 0))
    """
    result = run(tmp_path, text).wait(100)
    assert result.status == 0 and "SIGSEGV at sample 5" in result.stderr, result.stderr
    assert len(result.stderr.splitlines()) == 1


STUCK = """
import multiprocessing, signal, sys, threading, time, torch, instep

class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # It holds the GIL for good.
        return sum(range(10**15)) if index >= 2 else index

def start(**options):
    batches = iter(instep.DataLoader(Stuck(), num_workers=2, **options))
    next(batches), next(batches)
    return batches
"""


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    text = """
if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["instep.loader._loader"])
    kept = [start(multiprocessing_context="forkserver")]
    # Workers must outlive the thread that started them.
    thread = threading.Thread(target=lambda: kept.append(start()))
    thread.start()
    thread.join()
    time.sleep(0.3)
    print("workers:", len(multiprocessing.active_children()), flush=True)
    time.sleep(1000)
"""
    with run(tmp_path, STUCK + text) as running:
        running.wait_for("workers: 4")
        running.process.kill()
        assert running.wait().status == -signal.SIGKILL


def test_stuck_workers_do_not_hold_up_the_exit(tmp_path):
    text = """
def main():
    global kept
    kept = start(), start(persistent_workers=True)
    start()

child = multiprocessing.Process(target=main)
child.start()
child.join()
main()
sys.exit(child.exitcode)
"""
    result = run(tmp_path, STUCK + text).wait()
    assert (result.status, result.stderr) == (0, "")


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_their_loader_even_when_stuck(persistent):
    loader = instep.DataLoader(samples.Faulty(9, {1}, "hang"), num_workers=2, persistent_workers=persistent)
    for _ in loader:
        folders = [Path(f"/proc/{worker.pid}") for worker in workers()]
        break
    assert len(folders) == 2 and len(workers()) == 2 * persistent
    del loader

    def is_gone(folder):
        return not folder.exists() or "zombie" in (folder / "status").read_text()

    harness.eventually(lambda: all(map(is_gone, folders)), 10)


def test_verdict_names_the_sample_that_a_rank_waits_for(instep, script):
    train = script("""
        import time, torch, torch.distributed as dist, instep

        class Stuck(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return time.sleep(1000) if index == 43 else index

        dist.init_process_group("gloo")
        indices = range(40 * dist.get_rank(), 99)
        for batch in instep.DataLoader(Stuck(), 2, sampler=indices, num_workers=2):
            dist.barrier()
    """)
    result = instep("run", "--nproc-per-node", 2, "--stall-timeout", 2, train)
    verdict = result.verdict
    assert (verdict["kind"], verdict["culprits"]) == ("stalled", [1]), result.stderr
    assert (verdict["ranks"][1]["doing"], verdict["ranks"][1]["line"]) == ("waits for data", 9)
    assert f"is stuck on sample 43 at {train}:5." in verdict["hint"]
