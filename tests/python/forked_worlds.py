"""Runs each script as a world of two forked ranks, so that all cost one import of torch.

Arguments: AT_ONCE MODULE,... SCRIPT... It imports the modules first. Beside each script it leaves the files
`output` and `statuses`.
"""

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
from pathlib import Path

FORK = multiprocessing.get_context("fork")


def run_rank(script, rank):
    with script.with_name("output").open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # The ranks share the file, and may be killed, so each line is one write.
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(script.parent)
    runpy.run_path(str(script), {"rank": rank, "place": f"file://{script.with_name('store')}"})


def main(at_once, modules, *names):
    for module in modules.split(","):
        importlib.import_module(module)
    waiting, running = [Path(name) for name in names], {}
    while waiting or running:
        while waiting and len(running) < int(at_once):
            script = waiting.pop(0)
            running[script] = [FORK.Process(target=run_rank, args=(script, rank)) for rank in range(2)]
            for process in running[script]:
                process.start()
        alive = [process.sentinel for ranks in running.values() for process in ranks if process.is_alive()]
        multiprocessing.connection.wait(alive, timeout=0.5)
        for script, ranks in list(running.items()):
            if None not in (statuses := [process.exitcode for process in ranks]):
                script.with_name("statuses").write_text(json.dumps(statuses))
                del running[script]


if __name__ == "__main__":
    main(*sys.argv[1:])
