"""`instep.spawn`, called from this process. The tests share one warm parent."""

import gc
import importlib
import os
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import harness
import instep
from instep.spawning import _pool
from launching.events import starts_of


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory, guard):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.syspath_prepend(folder)
        resource_tracker.ensure_running()  # it stays, once a test has made a lock
        _pool.close_idle()
        before = descendants()
        yield folder
        _pool.close_idle()
        assert descendants() == before


def descendants(pid="self"):
    lists = Path("/proc", pid).glob("task/*/children")
    children = [child for path in lists for child in path.read_text().split()]
    return {*children, *(grandchild for child in children for grandchild in descendants(child))}


def train(rank, width, fault=None):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, width))
    loader = torch.utils.data.DataLoader(torch.ones(4, 2) * rank, 2, num_workers=1, persistent_workers=True)
    for batch in loader:
        model(batch).sum().backward()
    if rank == 1 and fault == "exception":
        raise ValueError("no labels")
    if rank == 1 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1 + (rank if fault == "mismatch" else 0)))
    return model.module.weight.grad


def test_each_rank_returns_its_result_and_later_calls_are_forked(tmp_path):
    for call in ("first", "second"):
        gradients = instep.spawn(train, (3,), 2, run_dir=tmp_path / call)
        assert [gradient.tolist() for gradient in gradients] == [[[2.0, 2.0]] * 3] * 2
    assert starts_of(tmp_path / "second") == ["warm"]


def test_ranks_have_their_variables_and_seeds_of_their_own(monkeypatch):
    def look(rank):
        variables = [
            os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
        ]
        return (
            variables,
            sys.argv,
            (torch.rand(1, dtype=torch.double).item(), numpy.random.rand(), random.random()),
        )

    draws = set()
    for devices in ("3", "5"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
        for rank, (variables, argv, drawn) in enumerate(instep.spawn(look, nprocs=2)):
            assert (variables, argv) == ([str(rank), str(rank), "2", devices], sys.argv)
            draws.update(drawn)
    assert len(draws) == 12


def test_failure_raises_with_the_verdict_and_the_traceback():
    with pytest.raises(
        instep.JobFailed, match=r"(?s)rank 1 raised ValueError: no labels.*in train"
    ) as failure:
        instep.spawn(train, (1, "exception"), 2)
    verdict = pickle.loads(pickle.dumps(failure.value)).verdict
    assert (verdict["kind"], verdict["culprits"], verdict["ranks"][1]["file"]) == ("exception", [1], __file__)


def test_restart_gives_the_result_of_the_attempt_that_finished():
    def flaky(rank):
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        return sys.exit(9) if (rank, attempt) == (1, "0") else attempt

    assert instep.spawn(flaky, nprocs=2, max_restarts=1) == ["1", "1"]


def test_tensors_queues_and_locks_are_shared_as_in_mp_spawn():
    def work(rank, tensors, queue, lock):
        with lock:
            tensors[-1].add_(rank + 1)
        queue.put(rank)

    context = mp.get_context("spawn")
    tensors, queue = [torch.zeros(1) for _ in range(260)], context.SimpleQueue()
    instep.spawn(work, (tensors, queue, context.Lock()), 2)
    assert (tensors[-1].item(), {queue.get(), queue.get()}) == (3, {0, 1})


def test_each_call_sees_the_source_as_it_is_at_that_call(project):
    def read(rank, path):
        if rank == 0:
            path.with_suffix(".started").touch()
        while "during" not in path.read_text():
            time.sleep(0.01)
        return importlib.import_module("settings").RATE

    path = project / "settings.py"
    for rate in (1, 2):
        path.write_text(f"RATE = {rate}")
        job = instep.spawn(read, (path,), 2, join=False)
        harness.eventually(path.with_suffix(".started").exists)
        assert not job.join(0) and set(map(str, job.pids())) <= descendants()
        path.with_suffix(".started").unlink()
        path.write_text("RATE = 'edited during the call'")
        assert job.results() == [rate, rate] and job.join()


def test_output_goes_to_sys_stdout_and_files_and_exit_handlers_are_seen_to(capsys, tmp_path):
    def talk(rank, folder):
        import atexit

        sys.log = open(folder / f"log{rank}", "w")  # noqa: SIM115
        sys.log.write("never closed")
        atexit.register(print, "leaving", file=sys.stderr)
        print("né")

    instep.spawn(talk, (tmp_path,), 2)
    assert capsys.readouterr() == ("né\n" * 2, "leaving\n" * 2)
    assert (tmp_path / "log1").read_text() == "never closed"


def test_finalizers_that_the_collector_runs_as_the_rank_ends_are_no_fault():
    def litter(rank):
        import weakref

        class Cycle:
            pass

        gc.disable()
        for _ in range(10_000):
            garbage = Cycle()
            garbage.itself = garbage
            weakref.finalize(garbage, int)
        gc.set_threshold(gc.get_count()[0] + 5_000)
        gc.enable()
        return rank

    assert instep.spawn(litter, nprocs=1) == [0]


def test_what_cannot_be_pickled_is_named_before_anything_starts(tmp_path):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"send args\[1\]\['hooks'\]\[0\] \(a lock\)"):
        instep.spawn(train, (1, {"hooks": [lock]}), 2, run_dir=tmp_path / "run")
    with pytest.raises(pickle.PicklingError, match="send lock, which fn uses"):
        instep.spawn(lambda rank: lock, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(instep.JobFailed, match="result cannot be sent"):
        instep.spawn(lambda rank: threading.Lock(), nprocs=2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"nprocs": 0}, ValueError, "nprocs: '0'"),
        ({"args": "path"}, TypeError, "args must be a tuple"),
        ({"stall_timeout": -1}, ValueError, "stall_timeout: '-1'"),
        ({"restarts": 1}, TypeError, "no option 'restarts'.*max_restarts"),
        ({"nprocs": 2, "run_dir": "/dev/null/run"}, instep.JobFailed, "cannot keep the run in /dev/null/run"),
    ],
)
def test_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        instep.spawn(print, **arguments)


def footprint():
    gc.collect()
    processes = ["self", *sorted(descendants())]
    counts = [[len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("fd", "task")] for pid in processes]
    pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes]
    return (processes, counts), pages


@pytest.mark.parametrize(
    "calls", [12, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_calls_in_a_row_leave_descriptors_threads_children_and_memory_flat(calls):
    def call(fault):
        try:
            instep.spawn(train, (1, fault), 2)
        except instep.JobFailed as failure:
            return failure.verdict["kind"]

    faults = [None, None, None, "exception", None, None, None, "killed", None, None, None, "mismatch"]
    for fault in dict.fromkeys(faults):
        call(fault)
    # The warm parent has its record open for a moment now and then.
    held, pages = min(footprint() for _ in range(3))
    planned = [faults[number % len(faults)] for number in range(calls)]
    assert [call(fault) for fault in planned] == planned
    harness.eventually(lambda: footprint()[0] == held, 5)
    growth = [after - before for before, after in zip(pages, footprint()[1], strict=True)]
    assert max(growth) * os.sysconf("SC_PAGE_SIZE") < 4 * 2**20


def test_threads_call_at_the_same_time(tmp_path):
    def meet(rank, number):
        dist.init_process_group("gloo")
        (tmp_path / str(number)).touch()
        while not (tmp_path / str(1 - number)).exists():
            time.sleep(0.01)
        total = torch.tensor(number + 1)
        dist.all_reduce(total)
        return total.item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda number: instep.spawn(meet, (number,), 2), range(2))) == [
            [2, 2],
            [4, 4],
        ]


@pytest.mark.slow
def test_variable_that_a_later_call_sets_before_torch_takes_effect(tmp_path, monkeypatch):
    def threads(rank, count):
        import os

        if count:
            os.environ["OMP_NUM_THREADS"] = count
        import torch

        return torch.get_num_threads()

    counts = ["1", "1", "2", "2", "2"]
    folders = [tmp_path / str(number) for number in range(len(counts))]
    monkeypatch.chdir(tmp_path)  # so that no earlier test's warm parent is used
    found = [
        instep.spawn(threads, (count,), run_dir=folder) for count, folder in zip(counts, folders, strict=True)
    ]
    assert found == [[int(count)] for count in counts]
    assert starts_of(folders[1]) == starts_of(folders[4]) == ["warm"]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert instep.spawn(threads, (None,)) == [1]
