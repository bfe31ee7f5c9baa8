"""How an all_reduce in two levels fails. The suite in `collectives/` checks its results."""

import textwrap

import pytest

from verdicts import START

pytestmark = pytest.mark.timeout(300)

# Each rank says what became of its call.
PRELUDE = f"""{START}
def attempt(call, count, *args, dtype=torch.float32, **options):
    values = torch.full((count,), 1 + rank, dtype=dtype)
    try:
        call(values, *args, **options)
        print("returned", values.unique().tolist())
    except dist.DistBackendError as error:
        print("raised,", "untouched:" if values.eq(1 + rank).all() else "changed:", repr(error))
dist.barrier()
"""


def start(hosts, text, *flags, count=2):
    hosts.write(PRELUDE + textwrap.dedent(text))
    return hosts.start(count, *flags, ranks=2)


def check(results, kind, culprits, said, times=2):
    for result in results:
        assert result.verdict, result.stderr
        assert (result.verdict["kind"], result.verdict["culprits"]) == (kind, culprits), result.stderr
        assert (result.status, result.stdout.count(said)) == (1, times), result.stdout + result.stderr


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("call", "culprits"),
    [
        ("attempt(dist.all_reduce, 300_000 + rank // 2)", []),
        slow("attempt(dist.all_reduce, 3, dtype=[torch.float32, torch.int32][rank // 2])", []),
        slow("attempt(dist.all_reduce, 300_000 if rank == 3 else 3)", [3]),
        slow("attempt(dist.all_reduce, 300_000) if rank < 2 else attempt(dist.broadcast, 5, 0)", []),
    ],
    ids=["size", "dtype", "one rank", "operation"],
)
def test_mismatch_raises_on_every_rank_and_changes_no_data(hosts, call, culprits):
    start(hosts, call)
    check(hosts.wait(200), "mismatch", culprits, "raised, untouched")


def test_host_that_freezes_in_mid_call_is_unreachable_and_the_waits_for_it_end(hosts):
    program = """
        values = torch.zeros(10_000_000)
        try:
            while True:
                dist.all_reduce(values)
                print("reduced")
        except dist.DistBackendError:
            print("raised")
    """
    first, second = start(hosts, program, "--host-timeout", 4)
    first.wait_for("reduced", count=4, timeout=200)
    second.freeze()
    check([first.wait()], "unreachable", [2, 3], "raised")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["dist.all_reduce", "lambda it: dist.all_reduce(it, async_op=True).wait()"])
def test_rank_that_never_comes_is_named_by_those_that_wait_on_both_hosts(hosts, call):
    start(hosts, f"time.sleep(600) if rank == 3 else attempt({call}, 3)", "--stall-timeout", 3)
    first, second = hosts.wait(200)
    check([first], "stalled", [3], "raised, untouched")
    check([second], "stalled", [3], "raised, untouched", times=1)


@pytest.mark.slow
def test_killed_rank_is_named_and_not_those_that_lose_their_bridge(hosts):
    start(hosts, "os.kill(os.getpid(), 9) if rank == 2 else attempt(dist.all_reduce, 300_000)")
    first, second = hosts.wait(200)
    check([first], "killed", [2], "raised, untouched")
    check([second], "killed", [2], "raised, untouched", times=1)


@pytest.mark.slow
def test_timeout_that_the_program_catches_ends_only_that_group(hosts):
    program = """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        if rank < 2:
            attempt(dist.all_reduce, 3, group=group)
        attempt(dist.all_reduce, 3)
    """
    start(hosts, program)
    first, second = hosts.wait(200)
    assert [(result.status, result.verdict) for result in (first, second)] == [(0, None)] * 2, first.stderr
    assert first.stdout.count("passed its timeout") == 2
    assert (first.stdout + second.stdout).count("returned [10.0]") == 4


@pytest.mark.slow
def test_three_hosts_reduce_also_in_a_group_of_two_of_them(hosts):
    program = """
        outer = dist.new_group([0, 1, 4, 5])
        for count in (3, 5000, 5_000_001):
            attempt(dist.all_reduce, count)
            attempt(dist.all_reduce, count, dtype=torch.int16)
            if rank not in (2, 3):
                attempt(dist.all_reduce, count, group=outer)
    """
    start(hosts, program, count=3)
    results = hosts.wait(250)
    assert [result.status for result in results] == [0] * 3, results[0].stderr
    printed = "".join(result.stdout for result in results)
    assert [printed.count(f"returned [{total}]") for total in (21.0, 21, 14.0)] == [18, 18, 12]
