"""A rank whose main function has returned ends, unless something in it may still have work to do."""

import sys
from pathlib import Path

from launching.events import events_of

START = (
    "import atexit, multiprocessing, os, queue, subprocess, sys, threading, time; "
    "from concurrent.futures import ThreadPoolExecutor; from threading import Thread"
)

# Each is one rank's program: the line that is named, and its status.
HELD_FOR_GOOD = {
    "queue": ("Thread(target=lambda: queue.Queue().get(), name='reader').start()", 0),
    "status": ("Thread(target=lambda: threading.Event().wait()).start(); raise SystemExit(7)", 7),
    "pool": (
        "ThreadPoolExecutor().submit(lambda: queue.SimpleQueue().get())",
        0,
    ),
    "child": ("multiprocessing.Process(target=lambda q=multiprocessing.Queue(): q.get()).start()", 0),
    "handler": ("atexit.register(lambda: threading.Event().wait())", 0),
}

STILL_AT_WORK = {
    "sleeping": "Thread(target=upload).start()",
    "timed": "Thread(target=lambda: (threading.Event().wait(5), done())).start()",
    "child": "multiprocessing.Process(target=upload).start()",
    "awaited daemon": "(it := Thread(target=upload, daemon=True)).start(); atexit.register(it.join)",
    "subprocess": "Thread(target=lambda: (subprocess.check_output(['sleep', '5']), done())).start()",
    "command in a handler": "atexit.register(lambda: (subprocess.call(['sleep', '5']), done()))",
    "trickle": "Thread(target=drip, daemon=True).start(); Thread(target=drink).start()",
}
WORK = """
items = queue.Queue()
def done():
    print("uploaded")
def upload():
    time.sleep(5)
    done()
def drip():
    for last in (0, 0, 0, 0, 1):
        time.sleep(1)
        items.put(last)
def drink():
    while not items.get():
        pass
    done()
"""


def test_what_would_hold_a_rank_for_ever_is_named_and_left_behind(start_instep, script, tmp_path):
    runs = {}
    for name, (line, _) in HELD_FOR_GOOD.items():
        before = f"{START}; log = open('{name}.txt', 'w'); log.write('kept'); "
        before += "atexit.register(print, 'exit handler')"
        runs[name] = start_instep("run", script(f"{before}\n{line}", f"{name}_holds.py"))
    for name, (_, status) in HELD_FOR_GOOD.items():
        result = runs[name].wait()
        (warning,) = events_of(result.run_dir, "warning")
        places = [(Path(holder["file"]).name, holder["line"]) for holder in warning["ranks"]]
        assert places == [(f"{name}_holds.py", 2)], result.stderr
        assert [ended["how"] for ended in events_of(result.run_dir, "rank_ended")] == [f"status {status}"]
        assert (result.stdout, (tmp_path / f"{name}.txt").read_text()) == ("exit handler\n", "kept")
        assert "Traceback" not in result.stderr and "Exception" not in result.stderr
        assert name != "queue" or "thread 'reader' is blocked  queue_holds.py:2  Thread(" in result.stderr


def test_what_may_still_have_work_to_do_is_waited_for(start_instep, script):
    runs = {
        name: start_instep("run", script(f"{START}\n{WORK}\n{line}", f"{name} works.py"))
        for name, line in STILL_AT_WORK.items()
    }
    results = {name: run.wait() for name, run in runs.items()}
    outcomes = {name: (result.status, result.stdout, result.stderr) for name, result in results.items()}
    assert outcomes == dict.fromkeys(runs, (0, "uploaded\n", ""))


def test_any_other_hang_gets_a_notice_and_then_the_stall_timeout(instep, script):
    train = script(f"{START}\nThread(target=lambda: time.sleep(600)).start()")
    result = instep("run", "--stall-notice", 0.5, "--stall-timeout", 2, train)
    assert (result.status, result.verdict["kind"], result.verdict["culprits"]) == (1, "stalled", [0])
    assert result.verdict["ranks"][0]["line"] == 2
    assert len(events_of(result.run_dir, "notice")) == 1


def test_sweep_whose_workers_are_held_by_a_feeding_thread_finishes(instep):
    path = Path(__file__).parents[1] / "scenarios/feeder_outlives_training.py"
    result = instep("watch", sys.executable, path, timeout=100)
    assert (result.status, result.verdict, result.stdout) == (0, None, "rate 0.1 done\nrate 0.01 done\n"), (
        result.stderr
    )
    line = next(
        number for number, text in enumerate(path.read_text().splitlines(), 1) if "blocks here" in text
    )
    holders = [holder for warning in events_of(result.run_dir, "warning") for holder in warning["ranks"]]
    named = sorted((holder["rank"], holder["doing"], holder["line"]) for holder in holders)
    assert named == [(rank, "thread 'feeder' is blocked", line) for rank in (0, 0, 1, 1)]
