"""What counts as progress, and that no timer of torch's ends a wait before instep's would."""

import pytest

from verdicts import check_healthy
from worlds import program, run_worlds, selected

pytestmark = pytest.mark.timeout(600)

# Rank 0 waits in `group` for as long as rank 1 takes, and the group's timeout is 2 s.
START = """
    dist.init_process_group("gloo", place, rank=rank, world_size=2)
    dist.barrier()
    shorten_default_timeout(2)
    group = dist.new_group([0, 1])
"""


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, guard):
    return run_worlds(tmp_path_factory.mktemp("worlds"), selected(request), START)


@pytest.fixture
def world(request, outcomes):
    return outcomes[request.node.name]


@program("""
    def tick():
        while True:
            print(time.ctime(), "still loading", flush=True)
            time.sleep(0.1)
    if rank == 1:
        threading.Thread(target=tick, daemon=True).start()
        while not os.path.exists("never"): time.sleep(0.05)  # rank 1 stalls here
    dist.barrier(group)  # rank 0 waits here
""")
def test_ticking_logger_and_polling_loop_are_no_progress(world):
    world.check_verdict("stalled", [1])
    # With credit for progress, it would be ten times the timeout.
    assert int(world.verdict["summary"].split()[-2]) < 20


@program("""
    with open(os.devnull, "wb", buffering=0) as upload:
        for _ in range(40 * rank):
            upload.write(bytes(100_000))
            time.sleep(0.1)
    dist.barrier(group)
""")
def test_io_is_progress(world):
    world.check_healthy()


@program("""
    if rank == 1:
        if (child := os.fork()) == 0:
            work_for(4)
            os._exit(0)
        os.waitpid(child, 0)
    dist.barrier(group)
""")
def test_work_of_a_child_is_progress(world):
    world.check_healthy()


@program("""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.nice(16 * rank)  # which leaves it 3% of that core
    work = dist.barrier(group, async_op=True) if rank == 0 else work_for(4)
    if rank == 0 and os.fork() == 0:
        work_for(4)
        os._exit(0)
    (work or dist.barrier(group, async_op=True)).wait()
""")
def test_rank_that_would_work_but_gets_no_core_is_not_idle(world):
    world.check_healthy()


@program("""
    store = dist.distributed_c10d._get_default_store()
    store.set_timeout(short := datetime.timedelta(seconds=2))
    work_for(4 * rank)
    dist.barrier(dist.new_group([0, 1]))
    assert store.timeout == short
""")
def test_working_rank_is_waited_for_in_new_group(world):
    world.check_healthy()


@program("""
    time.sleep(600 * rank)  # rank 1 stalls here
    dist.new_group([0, 1])  # rank 0 waits here
""")
def test_idle_rank_is_named_in_new_group_before_the_store_raises(world):
    world.check_verdict("stalled", [1])
    assert "has stalled" in world.verdict["summary"]


@program("""
    try:
        if rank == 0:
            dist.new_group([0, 1], timeout=datetime.timedelta(seconds=1))
    except RuntimeError:
        print("timed out", flush=True)
    dist.barrier()
""")
def test_timeout_that_the_user_gave_new_group_is_kept(world):
    world.check_healthy()
    assert "timed out" in world.output


@program("""
    dist.destroy_process_group()
    shorten_default_timeout(500)
    unguarded = dist.init_process_group.__wrapped__
    (unguarded if rank == 1 else dist.init_process_group)("gloo", f"{place}-2", rank=rank, world_size=2)
    for made in dist.group.WORLD, dist.new_group([0, 1]):
        assert made._get_backend(torch.device("cpu")).options._timeout.total_seconds() == 500
        dist.barrier(made)
""")
def test_gloo_keeps_its_timer_where_a_member_is_out_of_sight(world):
    world.check_healthy()


def test_working_rank_is_waited_for_in_init_process_group_and_the_store_gets_its_timer_back(instep, script):
    path = script("""
        import datetime, os, time, torch.distributed as dist
        dist.distributed_c10d.default_pg_timeout = short = datetime.timedelta(seconds=2)
        while os.environ["RANK"] == "1":
            if os.path.exists("0") and time.time() > os.path.getmtime("0") + 3:
                break
        open(os.environ["RANK"], "w").close()
        dist.init_process_group("gloo")
        assert dist.distributed_c10d._get_default_store().timeout == short
    """)
    check_healthy(instep("run", "--nproc-per-node", 2, path))
