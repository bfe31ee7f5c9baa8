"""What the warm parent leaves to the ranks. It follows a record here, and needs no torch for that."""

import os
import subprocess
import sys

import pytest

from instep.warm import _record

FOLLOW = """if True:
    import os, sys
    from instep.warm._preload import Preloader, Unusable
    def start_over(module):
        print("leaves out", module, flush=True)
        os._exit(0)
    preloader = Preloader(sys.argv[1], sys.argv[2:], start_over)
    try:
        preloader.catch_up()
    except Unusable as error:
        print(error, flush=True)
        os._exit(0)
    print("has", *sorted({"library", "own", "torch"} & set(sys.modules)))
"""


@pytest.fixture
def follow(script, tmp_path):
    def run(library, steps, torch="", left_out=()):
        script(library, "site-packages/library.py")
        script(torch, "site-packages/torch.py")
        script("raise SystemExit(print('ran the code of the project'))", "project/own.py")
        record = script("", "record")
        path = [str(tmp_path / "project"), str(tmp_path / "site-packages"), *filter(None, sys.path)]
        for module, container, changes in steps:
            _record.append(str(record), module, container, changes, path)
        variables = {"_INSTEP_TORCH": "/nowhere", "PATH": os.environ["PATH"]}
        command = [sys.executable, "-c", FOLLOW, record, *left_out]
        return subprocess.run(
            command, env=variables, stdout=subprocess.PIPE, text=True, timeout=60
        ).stdout.strip()

    return run


TORCH_THEN_LIBRARY = [("torch", "", {}), ("own", "", {}), ("missing", "", {}), ("library", "", {})]
HAZARDS = {
    "thread": "import threading, time; threading.Thread(target=time.sleep, args=(60,), daemon=True).start()",
    "descriptor": "import os; PIPE = os.pipe()",
    "child": "import subprocess; CHILD = subprocess.Popen(['true'])",
    "cuda": "import sys; is_initialized = lambda: True; sys.modules['torch.cuda'] = sys.modules[__name__]",
    "rank": "import os; os.getenv('LOCAL_RANK')",
    "project": "try:\n import own\nexcept BaseException:\n pass",
}


def test_only_installed_modules_are_imported(follow):
    harmless = "import importlib.util, os; importlib.util.find_spec('own'); os.environ.copy()"
    assert follow(harmless, TORCH_THEN_LIBRARY) == "has library torch"


@pytest.mark.parametrize("hazard", HAZARDS)
def test_module_that_a_fork_would_get_wrong_is_left_out(follow, hazard):
    assert follow(HAZARDS[hazard], TORCH_THEN_LIBRARY) == "leaves out library"


def test_torch_that_has_a_second_thread_makes_ranks_start_cold(follow):
    assert follow("", TORCH_THEN_LIBRARY, torch=HAZARDS["thread"]) == "importing torch starts a thread"


@pytest.mark.parametrize(
    ("steps", "outcome"),
    [
        ([("torch", "", {"CACHE": "a"}), ("library", "", {"CACHE": "a", "OTHER": "b"})], "has library torch"),
        ([("torch", "", {}), ("library", "", {"CACHE": "a"})], "leaves out library"),
        ([("torch", "", {}), ("library", "", {}), ("library", "", {"CACHE": "b"})], "leaves out library"),
    ],
    ids=["set before torch", "set after torch", "set by one rank"],
)
def test_module_is_imported_only_with_the_variables_that_ranks_would_give_it(follow, steps, outcome):
    assert follow("import os; os.environ.get('CACHE')", steps) == outcome


def test_torch_is_not_imported_ahead_of_a_module_that_came_before_it(follow):
    before, around = ([("library", "", {}), ("torch", container, {})] for container in ("", "library"))
    assert follow("", before, left_out=["library"]).startswith("library is imported before torch")
    assert follow("import torch", around, left_out=["library"]) == "has torch"


@pytest.mark.parametrize("asks_too", [False, True])
def test_lightnings_own_reading_of_the_rank_does_not_leave_it_out(follow, script, asks_too):
    reader = """
        import os
        def rank_zero_only(): ...
        def _get_rank(): return os.environ.get("RANK")
        rank_zero_only.rank = _get_rank()
    """
    script("", "site-packages/lightning/__init__.py")
    script(reader, "site-packages/lightning/fabric/utilities/rank_zero.py")
    library = "from lightning.fabric.utilities import rank_zero" + "; rank_zero._get_rank()" * asks_too
    assert follow(library, TORCH_THEN_LIBRARY) == ("leaves out library" if asks_too else "has library torch")
