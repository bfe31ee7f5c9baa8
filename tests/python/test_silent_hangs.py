"""Hangs in which no rank waits for another in one group: ranks that do not meet, and ranks that all rest."""

import multiprocessing
import os
import time

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import instep
from instep.spawning import _pool
from launching.events import events_of
from verdicts import free_port


@pytest.fixture(scope="module", autouse=True)
def warm_parent(guard):
    yield
    _pool.close_idle()


def join(rank, ranks, sizes, ports, ready):
    ready.wait()
    if ports[rank]:
        os.environ["MASTER_PORT"] = str(ports[rank])
    dist.init_process_group("gloo", rank=ranks[rank], world_size=sizes[rank])
    dist.barrier()


@pytest.mark.parametrize(
    ("ranks", "sizes", "own_port", "hint"),
    [
        ((0, 1, 2), (3, 4, 3), False, "The world size is 3 for ranks 0 and 2, but 4 for rank 1."),
        ((0, 1, 1), (3, 3, 3), False, "More than one process calls init_process_group as rank 1."),
        ((0, 1, 2), (3, 3, 3), True, "for ranks 1 and 2, but tcp://127.0.0.1:{port} for rank 0."),
    ],
)
def test_ranks_that_disagree_in_init_process_group_get_one_verdict(tmp_path, ranks, sizes, own_port, hint):
    port = free_port() if own_port else None
    arguments = (ranks, sizes, (port, None, None), multiprocessing.get_context("spawn").Barrier(3))
    with pytest.raises(instep.JobFailed) as failure:
        instep.spawn(join, arguments, 3, run_dir=tmp_path, stall_timeout=1.5, shutdown_timeout=1)
    verdict = failure.value.verdict
    assert (verdict["kind"], verdict["culprits"]) == ("absent", [0 if own_port else 1])
    assert hint.format(port=port) in verdict["hint"]
    assert len(events_of(tmp_path, "verdict")) == 1


class Stuck:
    """Until instep has said so."""

    def __init__(self, run_dir):
        self.run_dir = run_dir

    def __len__(self):
        return 1

    def __getitem__(self, index):
        while "is stuck at" not in (self.run_dir / "events.jsonl").read_text():
            time.sleep(0.2)
        return index


def load(rank, run_dir, stuck_ranks):
    dist.init_process_group("gloo")
    dist.barrier()
    if rank in stuck_ranks:
        list(DataLoader(Stuck(run_dir), num_workers=1))


@pytest.mark.parametrize(("stuck", "who"), [((0, 1), "ranks 0 and 1 have"), ((1,), "rank 1 has")])
def test_idle_ranks_that_nobody_waits_for_get_a_notice_and_no_verdict(tmp_path, stuck, who):
    instep.spawn(load, (tmp_path, stuck), 2, run_dir=tmp_path, stall_notice=0.8, stall_timeout=60)
    notice = next(it for it in events_of(tmp_path, "notice") if "is stuck at" in it["hint"])
    assert notice["summary"].startswith(f"{who} been idle for")
    assert [notice["ranks"][rank]["file"] for rank in stuck] == [__file__] * len(stuck)


def work(rank):
    dist.init_process_group("gloo")
    until = time.monotonic() + 2
    while time.monotonic() < until:
        time.sleep(0.1) if rank == 0 else None


def test_job_with_one_working_rank_is_not_called_idle(tmp_path):
    instep.spawn(work, (), 2, run_dir=tmp_path, stall_notice=1)
    assert not [it for it in events_of(tmp_path, "notice") if "been idle" in it["summary"]]
