"""Runs PyTorch's own distributed tests on stock Gloo and on instep, and fails if instep passes fewer."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import outcomes
from outcomes import Outcomes
from processes import die_with_parent

HERE = Path(__file__).resolve().parent
SILENCE_LIMIT = 600  # with no new result; the guard may have to be compiled first


def main() -> int:
    options = parse_options()
    lists = tomllib.loads((HERE / "lists.toml").read_text())
    wanted = lists["quick"] if options.quick else None
    status = 0
    # Some subgroup tests run only from eight ranks. Each further size takes what the one before skipped.
    for size in options.world_sizes or ([3] if options.quick or options.parts else [3, 8]):
        options.world_size = size
        faulty, wanted = compare_sides(options, wanted, lists["excused"])
        status |= faulty
    return status


def compare_sides(
    options: argparse.Namespace, wanted: list[str] | None, excused: dict[str, str]
) -> tuple[bool, list[str]]:
    """Returns whether there are faults, and the tests that stock skipped."""
    print(f"{options.world_size} ranks", flush=True)
    # Stock results are good only for the torch and the size that gave them.
    output = options.output.resolve() / f"torch-{version('torch')}-{options.world_size}-ranks"

    if options.only == "instep":
        if not (output / "stock" / "finished").exists():
            sys.exit(f"there are no stock results in {output}; make them with --only stock")
        stock = outcomes.load(output / "stock" / "results.jsonl")
        stock = {name: it for name, it in stock.items() if outcomes.is_wanted(name, wanted, options.parts)}
    else:
        stock = run_side(output / "stock", wanted, options, watched=False)
    remarks = [f"{name} fails on stock Gloo" for name, it in stock.items() if it.status == "failed"]

    if options.only == "stock" or not outcomes.passed(stock):
        faults = outcomes.faults_of_side(stock, "gloo")
    else:
        instep = run_side(output / "instep", outcomes.passed(stock), options, watched=True)
        faults, differences = outcomes.compare(stock, instep, excused)
        remarks += differences
    for remark in remarks:
        print(f"note: {remark}")
    for fault in faults:
        print(f"FAULT: {fault}")
    print(f"{len(faults)} fault(s); each test's log is under {output}")
    return bool(faults), [name for name, it in stock.items() if it.status == "skipped"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "-k",
        dest="parts",
        nargs="+",
        action="extend",
        default=[],
        help="only tests with one of these in the name",
    )
    add("--quick", action="store_true", help="only a representative part")
    add(
        "--only", choices=("stock", "instep"), help="one side; instep is compared with the last stock results"
    )
    add("--world-size", dest="world_sizes", type=int, nargs="+", help="default: 3, then 8 in a full run")
    add("--output", type=Path, default=HERE.parents[1] / "build" / "conformance", help="for results and logs")
    return parser.parse_args()


def run_side(
    folder: Path, names: list[str] | None, options: argparse.Namespace, *, watched: bool
) -> Outcomes:
    print(f"{folder.name}:", flush=True)
    started = time.monotonic()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "wanted.json").write_text(json.dumps({"names": names, "parts": options.parts}))
    results: Outcomes = {}
    # A verdict may stop the whole command. The next launch then takes up the remaining tests.
    while not (folder / "finished").exists():
        run_dir = folder / f"run-{len(results)}"
        command = [sys.executable, str(HERE / "side.py"), str(folder)]
        if watched:
            watch = [sys.executable, "-m", "instep", "watch", "--run-dir", str(run_dir), "--"]
            command = [*watch, *command, "--events", str(run_dir / "events.jsonl")]
        launch(command, folder, options.world_size)
        earlier, results = results, outcomes.load(folder / "results.jsonl")
        if not (folder / "finished").exists():
            if len(results) == len(earlier):
                sys.exit(f"the {folder.name} side ran no test:\n{(folder / 'stderr').read_text()[-4000:]}")
            *others, cut_short = (it for name, it in results.items() if name not in earlier)
            known = sum(len(it.verdicts) for it in others)
            cut_short.verdicts = outcomes.verdicts_in(run_dir / "events.jsonl")[known:]
            outcomes.append(folder / "results.jsonl", cut_short)
    counts = Counter(outcome.status for outcome in results.values())
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(f"{folder.name}: {summary}, in {time.monotonic() - started:.0f} s", flush=True)
    return results


def launch(command: list[str], folder: Path, world_size: int) -> None:
    """Ignores the exit status, since `instep watch` fails when the last test drew a verdict."""
    results = folder / "results.jsonl"
    results.touch()
    with (
        tempfile.TemporaryDirectory(prefix="conformance-") as scratch,
        (folder / "stderr").open("a") as stderr,
        subprocess.Popen(
            command,
            env=environment(scratch, world_size),
            stdin=subprocess.DEVNULL,
            stderr=stderr,
            preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        ) as process,
    ):
        try:
            while process.poll() is None and time.time() - results.stat().st_mtime < SILENCE_LIMIT:
                time.sleep(0.1)
        finally:
            process.kill()


def environment(scratch: str, world_size: int) -> dict[str, str]:
    ours = (name for name in os.environ if name == "INSTEP_CACHE_DIR" or not name.startswith("INSTEP_"))
    return {name: os.environ[name] for name in ours} | {
        "BACKEND": "gloo",
        "WORLD_SIZE": str(world_size),
        "INIT_METHOD": f"file://{scratch}/meeting",  # one test is skipped without it
        "GLOO_SOCKET_IFNAME": "lo",
        "TMPDIR": scratch,
        "XDG_STATE_HOME": scratch,  # keeps these runs out of the developer's list
        # Neither CUDA nor a pool of threads survives a fork.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }


if __name__ == "__main__":
    sys.exit(main())
