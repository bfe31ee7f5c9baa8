"""Backends whose calls return before they finish: `nccl_like`, and NCCL itself where there is a GPU."""

import functools
import shutil
import subprocess
import sys

import pytest

from verdicts import check_healthy, check_verdict

STAND_IN = """
        import os, sys, time, torch, torch.distributed as dist, nccl_like
        rank, device = int(os.environ["RANK"]), "cpu"
        dist.init_process_group("nccl_like")
"""
NCCL = """
        import os, sys, time, torch, torch.distributed as dist
        rank, device = int(os.environ["RANK"]), torch.device("cuda", 0)
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        dist.init_process_group("nccl", device_id=device)
"""


@functools.cache
def has_gpu():
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return shutil.which("nvidia-smi") and subprocess.run(probe, timeout=60, check=False).returncode == 0


@pytest.fixture(params=["stand-in", "nccl"])
def start(request, nccl_like):
    if request.param == "nccl" and not has_gpu():
        pytest.skip("needs a GPU")
    return NCCL if request.param == "nccl" else STAND_IN


def run(instep, path, *flags):
    return instep("run", *flags, "--nproc-per-node", 2, path)


def test_mismatch_that_the_backend_misreads_stops_the_ranks(instep, script, start):
    path = script(f"""{start}
        values = torch.ones(4, dtype=[torch.float32, torch.int32][rank], device=device)
        dist.all_reduce(values)  # rank 0 waits here  # rank 1 waits here
        time.sleep(60)
    """)
    check_verdict(run(instep, path), path, "mismatch", [])


def test_rank_that_leaves_is_named_with_the_line_of_the_call_not_of_its_use(instep, script, start):
    path = script(f"""{start}
        values = torch.ones(4, device=device)
        dist.all_reduce(values)
        values.sum().item()
        if rank == 1:
            sys.exit(0)  # rank 1 left here
        dist.all_reduce(values)  # rank 0 waits here
        values.sum().item()
    """)
    check_verdict(run(instep, path), path, "left", [1])


def test_spinning_on_an_unfinished_call_does_not_put_off_the_stall_timeout(instep, script, start):
    path = script(f"""{start}
        values = torch.ones(4, device=device)
        dist.all_reduce(values)
        values.sum().item()
        time.sleep(600 * rank)  # rank 1 stalls here
        dist.all_reduce(values)  # rank 0 waits here
        values.sum().item()
    """)
    check_verdict(run(instep, path, "--stall-timeout", 3), path, "stalled", [1])


def test_rank_that_runs_ahead_of_its_peer_is_no_fault(instep, script, start):
    path = script(f"""{start}
        model = torch.nn.Linear(4, 4).to(device)
        pair = dist.new_group([0, 1])
        time.sleep(rank)
        for _ in range(20):
            model(torch.ones(4, device=device)).sum().backward()
            dist.all_reduce(model.weight.grad, group=pair)
            dist.broadcast(model.bias.grad, 0, async_op=True).wait()
        model.weight.grad.sum().item()
        dist.destroy_process_group()
    """)
    check_healthy(run(instep, path))
