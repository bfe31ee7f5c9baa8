"""What a verdict adds to its kind: hints, and the lines of calls that the user's thread did not make."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from verdicts import check_verdict, free_port
from worlds import program, run_worlds, selected

pytestmark = pytest.mark.timeout(600)

START = """
    import socket
    from torch.nn import Linear, Sequential
    from torch.nn.parallel import DistributedDataParallel

    def start():
        dist.init_process_group("gloo", place, rank=rank, world_size=2)

    class Nested(torch.autograd.Function):
        \"""On CPU, autograd uses a thread of its own only for passes that are nested over 60 deep.\"""
        @staticmethod
        def forward(context, value, depth, innermost):
            context.rest = depth, innermost
            return value * 1
        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                nest(*context.rest)
            return gradient, None, None

    def nest(depth, innermost):
        if depth == 0:
            return innermost()
        Nested.apply(torch.ones((), requires_grad=True), depth - 1, innermost).backward()

    def on_autograds_thread(loss, backward):
        caller = threading.get_native_id()
        loss.register_hook(lambda _: print("elsewhere", threading.get_native_id() != caller, flush=True))
        nest(61, backward)
"""


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, guard):
    return run_worlds(tmp_path_factory.mktemp("worlds"), selected(request), START, imports="torch._dynamo")


@pytest.fixture
def world(request, outcomes):
    return outcomes[request.node.name]


@program("""
    start()
    DistributedDataParallel(Sequential(*(Linear(2, 2) for _ in range(1 + rank))))
""")
def test_models_with_other_numbers_of_parameters_get_a_hint(world):
    world.check_verdict("exception", [0, 1])
    assert "models differ" in world.verdict["hint"]


@program("""
    start()
    DistributedDataParallel(Linear(2, 2 + rank))  # rank 1 raises here
""")
def test_models_with_other_shapes_get_a_hint(world):
    world.check_verdict("exception", [1])
    assert "models differ" in world.verdict["hint"]


@program("""
    start()
    if rank == 0:
        dist.all_gather_object([None, None], "a metric")  # rank 0 waits here
    DistributedDataParallel(Linear(2, 2))  # rank 1 raises here
""")
def test_call_that_ddp_takes_for_its_own_is_not_blamed_on_the_models_alone(world):
    world.check_verdict("exception", [1])
    assert "made another collective" in world.verdict["hint"]


@program("""
    start()
    model = Linear(2, 2)
    model.register_buffer("seen", torch.zeros(1 + rank))
    DistributedDataParallel(model)  # rank 0 waits here  # rank 1 waits here
""")
def test_models_with_other_buffers_get_a_hint(world):
    world.check_verdict("mismatch", [])
    assert "models differ" in world.verdict["hint"]


@program("""
    if rank == 0:
        port = (taken := socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        print(port, os.getpid(), flush=True)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)  # rank 0 raises here
""")
def test_port_in_use_is_named_with_its_owner(world):
    world.check_verdict("exception", [0])
    port, owner = world.output.split()[:2]
    assert re.match(rf"Port {port} is in use by .*\b{owner}\b", world.verdict["hint"])


@program("""
    start()
    model = DistributedDataParallel(Linear(2, 2))
    if rank == 0:
        loss = model(torch.ones(2)).sum()
        def backward():
            loss.backward()  # rank 0 waits here
        on_autograds_thread(loss, backward)
    dist.barrier()  # rank 1 waits here
""")
def test_gradients_that_autograds_thread_reduces_have_the_line_of_backward(world):
    world.check_verdict("mismatch", [])
    assert "elsewhere True" in world.output


@program("""
    from torch.distributed.nn.functional import all_reduce
    start()
    loss = all_reduce(torch.ones(2, requires_grad=True)).sum()
    if rank == 0:
        def backward():
            loss.backward()  # rank 0 waits here
        on_autograds_thread(loss, backward)
    dist.barrier()  # rank 1 waits here
""")
def test_any_other_call_from_autograds_thread_has_that_line_too(world):
    world.check_verdict("mismatch", [])
    assert "elsewhere True" in world.output


@pytest.mark.parametrize("mode", ["run", "watch"])
def test_world_size_that_the_launch_cannot_reach_gets_a_hint(instep, script, mode):
    path = script(f"""
        import os, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)  # rank 0 waits here
        if "RANK" in os.environ:
            main(0)
        else:
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{free_port()}")
            import multiprocessing.resource_tracker; multiprocessing.resource_tracker.ensure_running()
            mp.start_processes(main, nprocs=1, start_method="fork")
    """)
    result = instep(mode, "--stall-timeout", 0.5, *([sys.executable] if mode == "watch" else []), path)
    check_verdict(result, path, "absent", [1])
    assert result.verdict["hint"].startswith("The world size is 2, but this command runs only 1 process ")


def show_as_cgroups(folder):
    """Runs in the new process. In namespaces of its own, `folder` takes the place of the kernel's files."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user_and_mounts, bind = 0x10000000 | 0x20000, 0x1000
    assert libc.unshare(new_user_and_mounts) == 0
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    assert libc.mount(bytes(folder), b"/sys/fs/cgroup", None, ctypes.c_ulong(bind), None) == 0


@pytest.mark.parametrize("counted", [True, False])
def test_kill_is_put_down_to_memory_only_if_the_cgroup_counts_it(instep, script, tmp_path, counted):
    counters = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if name := {"": f"{group}/memory.events", "memory": f"/memory{group}/memory.oom_control"}.get(
            controllers
        ):
            counters.append(f"{tmp_path}/cgroup{name}")
            Path(counters[-1]).parent.mkdir(parents=True, exist_ok=True)
            Path(counters[-1]).write_text("oom 3\noom_kill 3\n")
    path = script(f"""
        import os, pathlib, time
        held = b"x" * 200 * 2**20
        time.sleep(2.5 * {counted})
        for counter in {counters}:
            pathlib.Path(counter).write_text("oom 4\\noom_kill {3 + counted}\\n")
        os.kill(os.getpid(), 9)
    """)
    try:
        result = instep("run", path, preexec_fn=lambda: show_as_cgroups(tmp_path / "cgroup"))
    except subprocess.SubprocessError:
        pytest.skip("needs user namespaces")
    check_verdict(result, path, "killed", [0])
    held = re.fullmatch(
        r"The kernel killed it because memory ran out. It last held (\d+) MiB.", result.verdict["hint"]
    )
    assert 200 <= int(held[1]) < 300 if counted else result.verdict["hint"] == ""
