"""The manual's commands run as written, once their placeholders are filled in."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import pytest

from cluster.hosts import free_port
from harness import Running, write_script
from manual.pages import blocks

LINES = sorted({it.partition(" #")[0].strip() for text in blocks("sh").values() for it in text.splitlines()})
# The tests of packaging, the demo and Slurm run these.
ELSEWHERE = ("make ", "pip ", "srun ", "sbatch ")
OF_HOSTS = [line for line in LINES if "--nnodes" in line]
OF_ONE_HOST = [line for line in LINES if line not in OF_HOSTS and not line.startswith(ELSEWHERE)]
TRAIN = "import os; print('trains as', os.environ.get('RANK'))"
SHELL = "import os, sys; os.execvp('sh', ['sh', '-c', sys.argv[1]])"

PRINTED = {
    "instep run": "trains as 1",
    "instep watch": "trains as None",
    "instep explain": "rank 1 exited",
    "instep status --json": '"state": "ended"',
    "instep status": "rank 1 exited",
    "instep top": "rank 1 exited",
    "instep doctor": "all_reduce",
}
MADE = {
    "instep report --trace": "instep-*.trace.json",
    "instep report 7f3a": "run.html",
    "instep report": "instep-*.html",
    "mkdir source": "source/**/train.py",
}


def start(folder, line, **variables):
    write_script(folder, TRAIN)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return Running(folder, line, program=("-c", SHELL), env={"PATH": path} | variables)


def entry_for(line, table):
    return next((value for words, value in table.items() if line.startswith(words)), None)


@pytest.mark.parametrize(
    "line", [pytest.param(it, marks=[pytest.mark.slow] * ("doctor" in it)) for it in OF_ONE_HOST]
)
def test_command_does_what_it_says(instep, script, tmp_path, line):
    failing = "import os, time; os._exit(3) if os.environ['RANK'] == '1' else time.sleep(60)"
    earlier = instep("run", "--nproc-per-node", 2, script(failing)).run_dir
    run_id = json.loads((earlier / "instep-run.json").read_text())["id"]
    filled = re.sub("RUN_DIRECTORY|/shared/runs/first-try", str(earlier), line.replace("7f3a", run_id[:4]))
    result = start(tmp_path, filled).wait(200)
    assert result.status == 0, result.stderr
    if printed := entry_for(line, PRINTED):
        assert printed in result.stdout
    else:
        assert list(tmp_path.glob(entry_for(line, MADE)))


@pytest.mark.parametrize("line", OF_HOSTS)
def test_command_starts_eight_ranks_on_each_of_four_hosts(guard, tmp_path, line):
    port = free_port()
    filled = line.replace("addr gpu0", "addr 127.0.0.1").replace("gpu0", f"127.0.0.1:{port}")
    with contextlib.ExitStack() as started:
        hosts = []
        for number in range(4):
            variables = {
                "N": number,
                "INSTEP_HOST_NAME": f"gpu{number}",
                "INSTEP_MASTER_PORT": None if "c10d" in line else port,
                "INSTEP_RDZV_CONF": f"is_host={int(number == 0)}" if "c10d" in line else None,
            }
            hosts.append(started.enter_context(start(tmp_path / str(number), filled, **variables)))
        results = [host.wait() for host in hosts]
    assert [it.status for it in results] == [0] * 4, results[0].stderr
    printed = "".join(it.stdout for it in results).splitlines()
    assert sorted(printed) == sorted(f"trains as {rank}" for rank in range(32))
