"""`instep.spawn` in scripts and in a notebook."""

import os
import signal
import subprocess
import sys

import pytest
from jupyter_client.manager import KernelManager

from harness import Running, environment, eventually

WAITING = """
    import instep, os, subprocess, time
    def work(rank, seconds):
        subprocess.run(f"setsid sleep {seconds} &", shell=True)
        print("ready", os.getppid())
        time.sleep(seconds)
    if __name__ == "__main__":
        try:
            instep.spawn(work, (600,), 2)
        except (KeyboardInterrupt, instep.JobFailed) as error:
            print(type(error).__name__, instep.spawn(work, (0,), 2))
"""


@pytest.fixture
def python(tmp_path, guard):
    started = []

    def start(*args):
        started.append(Running(tmp_path, *args, program=[]))
        return started[-1]

    yield start
    for caller in started:
        caller.kill()


def test_importing_spawn_does_not_import_torch():
    code = "import sys; from instep import JobFailed, spawn; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_ranks_import_the_script_and_return_its_classes(python, script):
    path = script("""
        import dataclasses, gzip, os, instep
        @dataclasses.dataclass
        class Score:
            name: str
        if __name__ != "__main__":
            archive = gzip.open("unclosed.gz", "wt")
        def work(rank, given):
            archive.write("kept")
            return Score(given.name + __name__)
        if __name__ == "__main__":
            scores = instep.spawn(work, (Score("in "),))
            print(scores == [Score("in __mp_main__")], gzip.open("unclosed.gz").read())
    """)
    result = python(path).wait()
    assert (result.status, result.stdout, result.stderr) == (0, "True b'kept'\n", "")


def test_script_without_a_main_guard_is_told_so(python, script):
    result = python(script("import instep; instep.spawn(print)")).wait()
    assert result.status == 1 and 'call instep.spawn under `if __name__ == "__main__":`' in result.stderr


@pytest.mark.parametrize("target", ["caller", "process group", "supervisor"])
def test_call_that_is_cut_short_is_followed_by_one_that_works(python, script, target):
    caller = python(script(WAITING))
    caller.wait_for("ready", count=2)
    if target == "supervisor":
        os.kill(int(caller.stdout.split()[1]), signal.SIGKILL)
    else:
        (os.kill if target == "caller" else os.killpg)(caller.process.pid, signal.SIGINT)
    result = caller.wait()
    raised = "JobFailed" if target == "supervisor" else "KeyboardInterrupt"
    assert result.status == 0 and result.stdout.endswith(f"{raised} [None, None]\n"), result.stderr
    assert "Traceback" not in result.stderr


def test_second_ctrl_c_kills_the_ranks(python, script):
    path = script("""
        import instep, os, signal, time
        def work(rank):
            signal.signal(signal.SIGINT, lambda *_: os.write(1, b"not yet\\n"))
            print("ready")
            time.sleep(600)
        if __name__ == "__main__":
            instep.spawn(work, shutdown_timeout=600)
    """)
    caller = python(path)
    for text in ("ready", "not yet"):
        caller.wait_for(text)
        caller.process.send_signal(signal.SIGINT)
    assert caller.wait().status == -signal.SIGINT


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_killed_caller_leaves_nothing(python, script, kill):
    caller = python(script(WAITING))
    caller.wait_for("ready", count=2)
    kill(caller.process.pid, signal.SIGKILL)
    eventually(lambda: not caller.processes())


CELL = """
import instep, time

class Scale:
    factor = {factor}

def work(rank, seconds=0):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    print("rank", rank, "is ready")
    time.sleep(seconds)
    return total.item() * Scale.factor, Scale()
"""
CALL = "print([(value, type(scale) is Scale) for value, scale in instep.spawn(work, nprocs=2)])"


def test_notebook_spawns_functions_of_its_cells_and_can_interrupt_them(tmp_path, guard):
    kernel = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    kernel.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.start_kernel(cwd=str(tmp_path), env=environment(tmp_path, {"IPYTHONDIR": tmp_path / "ipython"}))
    client = kernel.blocking_client()
    client.start_channels()

    def execute(code, interrupt=False):
        shown = []

        def on_output(message):
            shown.append(message["content"].get("text", ""))
            if interrupt and "is ready" in shown[-1] and "".join(shown).count("is ready") == 2:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, timeout=100, output_hook=on_output)["content"]
        return reply.get("ename"), "".join(shown)

    try:
        client.wait_for_ready(60)
        for factor in (1, 10):
            execute(CELL.format(factor=factor))
            error, shown = execute(CALL)
            assert error is None and "rank 1 is ready" in shown
            assert shown.endswith(f"{[(3 * factor, True)] * 2}\n")
            assert execute("instep.spawn(work, (600,), 2)", interrupt=True)[0] == "KeyboardInterrupt"
        assert execute("instep.spawn(lambda rank: 1 / rank, nprocs=2)")[0] == "JobFailed"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()


def test_ranks_have_the_callers_interpreter_options(python, script):
    path = script("""
        import instep, sys
        def options(rank):
            return sys.flags.optimize, sys.flags.dev_mode, sys.warnoptions
        if __name__ == "__main__":
            print([instep.spawn(options) for _ in range(2)] == [[options(0)]] * 2, __debug__)
    """)
    result = python("-O", "-X", "dev", "-W", "error::UserWarning", path).wait()
    assert (result.status, result.stdout, result.stderr) == (0, "True False\n", "")
