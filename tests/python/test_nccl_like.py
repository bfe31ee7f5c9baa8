"""The stand-in for NCCL does what the other tests rely on. instep is not involved."""

import subprocess
import sys

from harness import environment

PROGRAM = """
    import copy, datetime, os, time, torch, torch.distributed as dist, torch.multiprocessing as mp
    import nccl_like

    def moves_data(rank):
        mine = lambda count=2: torch.full((count,), rank + 1.0)
        dist.all_reduce(total := mine(1 << 20))
        assert total.eq(3).all()
        dist.broadcast(copied := mine(), 1)
        dist.all_gather(parts := [mine(), mine()], copied * rank)
        assert [part.tolist() for part in parts] == [[0, 0], [2, 2]]
        dist.all_gather_into_tensor(whole := mine(4), mine())
        dist.reduce_scatter_tensor(part := mine(), whole)
        assert part.tolist() == [2 * rank + 2] * 2
        ring = [dist.P2POp(dist.isend, mine(1 << 20), 1 - rank), dist.P2POp(dist.irecv, total, 1 - rank)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert total.eq(2 - rank).all()
        dist.all_gather_object(names := [None, None], f"rank {rank}", group=dist.new_group([0, 1]))
        assert names == ["rank 0", "rank 1"]
        assert dist.all_reduce(mine(), async_op=True).get_future().wait()[0].tolist() == [3, 3]

    def trains(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        alone, ddp = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
        for batch in torch.randn(3, 2, 3):
            ddp(batch[rank]).square().mean().backward()
            alone(batch).square().mean().backward()
        for ours, theirs in zip(model.parameters(), alone.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad)

    def returns_at_once_and_misreads(rank):
        while rank == 1 and not os.path.exists("returned"):
            time.sleep(0.01)
        dist.all_reduce(values := torch.ones(2, dtype=[torch.float32, torch.int32][rank]))
        open("returned", "w").close()
        assert values.tolist() == [[1, 1], [0x3F800001] * 2][rank]

    def hangs_until_aborted(rank):
        group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=0.3))
        work = dist.all_reduce(values := torch.ones(1 + rank), group=group, async_op=True)
        assert work.get_future_result().wait() == 1 and not work.is_completed()
        group.abort()
        assert values[0].item() == 1

    def replays_what_it_captured(rank):
        values = torch.ones(1)
        with nccl_like.capture():
            dist.all_reduce(values)
        assert values.item() == 1
        nccl_like.replay(), nccl_like.replay()
        assert values.item() == 4

    def ignores_the_dead(rank):
        if rank == 1:
            os._exit(0)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(0.3)
        assert not work.is_completed() and not work.get_future_result().done()
        nccl_like.fail()
        assert work.get_future_result().wait() == 2

    def main(rank):
        dist.init_process_group("nccl_like", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for case in (moves_data, trains, returns_at_once_and_misreads, hangs_until_aborted,
                     replays_what_it_captured, ignores_the_dead):
            dist.barrier()
            case(rank)
        print("done")

    mp.start_processes(main, nprocs=2, start_method="fork")
"""


def test_it_behaves_as_nccl_does_in_forked_ranks(script, tmp_path, nccl_like):
    variables = environment(tmp_path, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "OMP_NUM_THREADS": "1"})
    command = [sys.executable, script(PROGRAM)]
    result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
