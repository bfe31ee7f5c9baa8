"""Backends whose calls return before they finish: `nccl_like`, and NCCL itself where there is a GPU."""

import functools

import pytest

import devices
from verdicts import check_verdict
from worlds import program, run_worlds, selected

pytestmark = [pytest.mark.timeout(600), pytest.mark.usefixtures("nccl_like")]

BACKENDS = {
    "nccl_like": """
        import nccl_like
        from nccl_like import capture, replay
        backend, device = "nccl_like", torch.device("cpu", 0)
    """,
    "nccl_like_gpu": """
        import devices, nccl_like
        from nccl_like import capture, replay
        device = devices.prepare(backend := "nccl_like_gpu", rank)
    """,
    "nccl": """
        import devices
        device = devices.prepare(backend := "nccl", rank)
        graph = torch.cuda.CUDAGraph()
        capture, replay = lambda: torch.cuda.graph(graph), graph.replay
    """,
}
START = """
        def ones(count=4, dtype=torch.float32):
            return torch.ones(count, dtype=dtype, device=device)

        def connected(group=None):
            dist.all_reduce(values := ones(), group=group)
            assert values.sum().item() == 8
            return group

        def start(**options):
            dist.init_process_group(backend, place, rank=rank, world_size=2, **options)
            connected()

        def impatient_group():
            shorten_default_timeout(4)
            return connected(dist.new_group([0, 1]))
"""


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, guard):
    @functools.cache
    def on(backend):
        devices.require(backend)
        real = backend == "nccl"
        folder, tests = tmp_path_factory.mktemp(backend), selected(request, backend=backend)
        start = BACKENDS[backend].rstrip(" ") + START
        imports = "torch._dynamo" if real else "torch._dynamo,nccl_like"  # DDP imports the first
        return run_worlds(folder, tests, start, imports=imports, at_once=1 if real else 10)

    return on


@pytest.fixture
def world(request, outcomes, backend):
    return outcomes(backend)[request.node.name]


any_backend = pytest.mark.parametrize(
    "backend", ["nccl_like", pytest.param("nccl_like_gpu", marks=pytest.mark.slow), "nccl"]
)
# Nothing makes real NCCL fail on demand.
stand_in = pytest.mark.parametrize("backend", ["nccl_like"])


@any_backend
@program("""
    start()
    dist.all_reduce(ones(4, [torch.float32, torch.int32][rank]))  # rank 0 waits here  # rank 1 waits here
    time.sleep(60)
""")
def test_mismatch_that_the_backend_misreads_stops_the_ranks(world):
    world.check_verdict("mismatch", [])
    assert world.statuses == [-15, -15]


@any_backend
@program("""
    start()
    dist.all_reduce(values := ones(4 + rank))  # rank 0 waits here  # rank 1 waits here
    values.sum().item()
""")
def test_mismatch_that_hangs_the_backend_stops_the_ranks(world):
    world.check_verdict("mismatch", [])


@any_backend
@program("""
    start()
    if rank == 1:
        sys.exit(0)  # rank 1 left here
    dist.all_reduce(values := ones())  # rank 0 waits here
    values.sum().item()
""")
def test_rank_that_leaves_is_named_with_the_line_of_the_call_not_of_its_use(world):
    world.check_verdict("left", [1])


@any_backend
@program("""
    os.environ["NCCL_LIKE_NOTICES_DEAD_PEERS"] = "1"
    start()
    if rank == 1:
        os.kill(os.getpid(), 9)
    dist.all_reduce(values := ones())  # rank 0 waits here
    values.sum().item()
""")
def test_killed_rank_is_named_and_the_watchdog_does_not_end_its_peer(world):
    world.check_verdict("killed", [1])
    assert world.statuses[0] != -6


@any_backend
@program("""
    start()
    group = impatient_group()
    time.sleep(600 * rank)  # rank 1 stalls here
    dist.all_reduce(values := ones(), group=group)  # rank 0 waits here
    values.sum().item()
""")
def test_idle_rank_is_named_before_the_backends_own_timer_acts(world):
    world.check_verdict("stalled", [1])
    assert world.statuses == [-15, -15]


@any_backend
@program("""
    start()
    group, late = impatient_group(), dist.new_group([0, 1])
    dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=2))
    if rank == 0:
        work_for(5)
    dist.all_reduce(values := ones(), group=group, async_op=True)
    connected(late)  # it connects only now, through the store
    dist.destroy_process_group()
""")
def test_working_rank_is_waited_for_past_the_timers_of_the_backend_and_the_store(world):
    world.check_healthy()


@any_backend
@program("""
    start()
    group = connected(dist.new_group([0, 1], timeout=datetime.timedelta(seconds=3)))
    if rank == 1:
        while True: time.sleep(0.001)  # rank 1 stalls here
    dist.all_reduce(values := ones(), group=group)  # rank 0 waits here
    values.sum().item()
""")
def test_timeout_that_the_user_set_is_kept_by_the_clock_and_blames_the_awaited_rank(world):
    world.check_verdict("stalled", [1])
    assert "did not come before the timeout of rank 0" in world.verdict["summary"]
    assert world.statuses == [-15, -15]


@any_backend
@program("""
    start()
    groups = [None, connected(dist.new_group([0, 1]))]
    dist.barrier(groups[rank])  # rank 0 waits here  # rank 1 waits here
""")
def test_barriers_that_wait_for_each_other_are_proof(world):
    world.check_verdict("mismatch", [])


@any_backend
@program("""
    start()
    groups = [impatient_group(), impatient_group()]
    dist.all_reduce(values := ones(), group=groups[rank])  # rank 0 waits here  # rank 1 waits here
    values.sum().item()
""")
def test_other_calls_that_wait_for_each_other_get_a_notice_and_then_the_timeout(world):
    world.check_verdict("mismatch", [])
    assert [notice["summary"] for notice in world.notices] == ["ranks 0 and 1 wait for each other"]


@any_backend
@program("""
    start()
    first, second = [impatient_group(), impatient_group()][:: 1 - 2 * rank]
    dist.all_reduce(values := ones(), group=first)
    dist.all_reduce(values, group=second)
    values.sum().item()
""")
def test_calls_that_match_but_block_each_other_on_the_stream_end_in_a_verdict(world):
    world.check_verdict("stalled", [])


@stand_in
@program("""
    os.environ["NCCL_LIKE_SPINS"] = "1"
    start()
    nccl_like.cut(group := impatient_group())
    dist.all_reduce(values := ones(), group=group)  # rank 0 waits here  # rank 1 waits here
    values.sum().item()
""")
def test_spinning_on_a_call_that_never_finishes_is_no_progress(world):
    world.check_verdict("stalled", [])
    # With credit for progress, it would be ten times the timeout.
    assert int(world.verdict["summary"].split(" has not finished in ")[1].split()[0]) < 40


@stand_in
@program("""
    start()
    group = impatient_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    loss = model(ones()).sum()
    torch.cpu.synchronize()
    dist.barrier()
    nccl_like.cut(group)
    loss.backward()  # rank 0 waits here  # rank 1 waits here
""")
def test_gradients_that_never_finish_are_named(world):
    world.check_verdict("stalled", [])
    assert "DDP gradients" in world.verdict["ranks"][0]["doing"]


@stand_in
@program("""
    start()
    nccl_like.cut(group := impatient_group())
    ring = [dist.P2POp(dist.isend, ones(), 1 - rank, group), dist.P2POp(dist.irecv, ones(), 1 - rank, group)]
    for work in dist.batch_isend_irecv(ring):  # rank 0 waits here  # rank 1 waits here
        work.wait()
    ones().sum().item()
""")
def test_coalesced_messages_that_never_finish_are_named(world):
    world.check_verdict("stalled", [])


@stand_in
@program("""
    start()
    nccl_like.cut(group := impatient_group())
    dist.all_reduce(ones(), group=group, async_op=True)  # rank 0 waits here  # rank 1 waits here
    dist.destroy_process_group()
""")
def test_call_that_holds_up_the_groups_destruction_is_named(world):
    world.check_verdict("stalled", [])


@stand_in
@program("""
    start()
    dist.barrier()
    if rank == 1:
        nccl_like.fail()
    dist.all_reduce(values := ones())  # rank 0 waits here  # rank 1 fails here
    values.sum().item()
""")
def test_asynchronous_error_is_reported_by_instep_and_not_by_the_watchdog(world):
    world.check_verdict("exception", [1])
    assert "asynchronous error" in world.verdict["summary"]
    assert world.statuses == [-15, -15]


@stand_in
@program("""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    start()
    nccl_like.cut()
    dist.all_reduce(values := ones())
    nccl_like.fail()
    assert values.sum().item() == 4
    time.sleep(3)
""")
def test_program_that_asks_for_the_backends_errors_keeps_them(world):
    world.check_healthy()


def skip_where_device_id_is_refused(world):
    if "device_id parameter must be an accelerator" in world.output:
        pytest.skip("this torch binds no group to the CPU")


@any_backend
@program("""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    start(device_id=device)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert dist.group.WORLD.bound_device_id == device
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
    pair, alone = dist.new_group([0, 1]), dist.split_group(split_ranks=[[0], [1]])
    time.sleep(rank)
    for _ in range(10):
        model(ones()).sum().backward()
        dist.broadcast(ones(), 0, pair, async_op=True).wait()
        dist.all_reduce(ones(1 + rank), group=alone)
        with dist._coalescing_manager(device=device, async_ops=True) as block:
            dist.all_reduce(first := ones(2))
            dist.all_reduce(second := ones(3))
        block.wait()
        ring = [dist.P2POp(dist.isend, first * rank, 1 - rank), dist.P2POp(dist.irecv, first, 1 - rank)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
    assert (first.tolist(), second.tolist()) == ([2 - 2 * rank] * 2, [2] * 3)
    assert model.module.bias.grad.tolist() == [10] * 4
    dist.destroy_process_group()
    place += "-again"
    start()
    dist.destroy_process_group()
""")
def test_device_id_splits_coalescing_ddp_and_a_new_group_work_with_a_rank_ahead(world):
    skip_where_device_id_is_refused(world)
    world.check_healthy()


@any_backend
@program("""
    start(device_id=device)
    half = dist.split_group(split_ranks=[[0, 1]])
    dist.all_reduce(ones(4 + rank), group=half)  # rank 0 waits here  # rank 1 waits here
    time.sleep(60)
""")
def test_calls_in_a_split_group_are_compared(world):
    skip_where_device_id_is_refused(world)
    world.check_verdict("mismatch", [])


@any_backend
@program("""
    start(device_id=device)
    if rank == 0:
        dist.split_group(split_ranks=[[0, 1]])  # rank 0 waits here
    dist.barrier()  # rank 1 waits here
""")
def test_split_that_one_rank_skips_is_a_mismatch(world):
    skip_where_device_id_is_refused(world)
    world.check_verdict("mismatch", [])


@any_backend
@program("""
    start(device_id=device)
    values = ones()
    with capture():
        dist.all_reduce(values)
    replay(), replay()
    print("replayed", values.sum().item(), flush=True)
    dist.all_reduce(ones(4 + rank))  # rank 0 waits here  # rank 1 waits here
    time.sleep(60)
""")
def test_captured_calls_are_not_numbered_and_later_calls_are_still_compared(world):
    skip_where_device_id_is_refused(world)
    world.check_verdict("mismatch", [])
    assert world.output.count("replayed 16.0") == 2
    assert world.verdict["summary"].endswith("call 2)")


def test_rank_that_never_joins_a_lazy_group_is_absent(instep, script):
    path = script("""
        import os, time, torch, torch.distributed as dist, nccl_like
        time.sleep(600 * int(os.environ["RANK"]))  # rank 1 stalls here
        dist.init_process_group("nccl_like")
        dist.all_reduce(torch.ones(1))  # rank 0 waits here
    """)
    check_verdict(instep("run", "--stall-timeout", 2, "--nproc-per-node", 2, path), path, "absent", [1])


def test_observe_leaves_the_timeout_and_the_watchdog_alone(instep, script):
    path = script("""
        import datetime, torch, torch.distributed as dist, nccl_like
        dist.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=0.5)
        dist.init_process_group("nccl_like", store=dist.HashStore(), rank=0, world_size=1)
        nccl_like.cut()
        dist.barrier()
    """)
    result = instep("run", "--observe", path)
    assert result.verdict["summary"] == "rank 0 was killed by SIGABRT", result.stderr


@any_backend
@program("""
    import instep
    start()

    def train(values):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).to(device)
        model = torch.nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1e-6)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        job, steps = instep.Job({"model": model, "optimizer": optimizer}), []
        for value in job.batches(values):
            with job.step() as step:
                optimizer.zero_grad()
                inputs = ones() * value
                if value < 0:  # late in the backward pass
                    inputs.requires_grad_().register_hook(lambda _: ones(1 << 58))
                model(inputs).square().sum().backward()
                optimizer.step()
            steps.append("lost" if not step.committed else "filler" if step.filler else "real")
        return steps, torch.nn.utils.parameters_to_vector(model.parameters())

    steps, disturbed = train([[1, 2], [4, -1, 5, -1, 6]][rank])
    assert steps == ["real", "lost", "real", "lost", ["filler", "real"][rank]], steps
    assert torch.equal(disturbed, train([[1, 2, 6], [4, 5, 6]][rank])[1])
""")
def test_job_with_lost_steps_and_a_filler_ends_as_an_undisturbed_one(world):
    world.check_healthy()
