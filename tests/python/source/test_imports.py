"""What a process imports after the project has been edited."""

import json
import os
import shutil
import sys
import time

import pytest

from source.project import Project

PACKAGES = {
    "train.py": """
        import importlib.resources, inspect, pkgutil
        import kit.parts.deep, space.inner, single
        for module in (kit, kit.parts.deep, space.inner, single):
            print(module.__file__, module.__package__, type(module.__loader__).__name__, module.__cached__)
            print(inspect.getsource(module))
        print(list(kit.__path__), list(space.__path__))
    """,
    "kit/__init__.py": "KIT = 1",
    "kit/parts/__init__.py": "",
    "kit/parts/deep.py": "from .. import KIT",
    "space/inner.py": "INNER = 1",
    "single.py": "SINGLE = 1",
}


def test_modules_look_as_before_even_when_the_whole_project_is_gone(project):
    project.write(PACKAGES)
    stock = project.output(project / "train.py")
    project.freeze()
    assert project.output(project / "train.py") == stock
    shutil.rmtree(project.folder)
    assert project.output(project / "train.py", cwd=project.tmp_path) == stock
    assert not project.folder.exists()


def test_resources_and_namespace_portions_work_as_before(project):
    project.write(
        {
            "train.py": """
                import importlib.resources, pkgutil
                import space.here, space.there
                print(importlib.resources.files("kit").joinpath("words.txt").read_text())
                print(pkgutil.get_data("kit", "words.txt").decode())
                print(*(module.name for module in pkgutil.iter_modules(space.__path__)))
            """,
            "kit/__init__.py": "",
            "kit/words.txt": "old",
            "space/here.py": "",
            "../other/space/there.py": "",
        }
    )
    project.freeze(project / "../other")
    project.write({"kit/words.txt": "new", "../other/space/there.py": "("})
    assert project.output(env={"PYTHONPATH": project / "../other"}) == "new\nnew\nhere there"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_of_every_start_method_get_the_frozen_script_and_modules(project, method):
    project.write(
        {
            "train.py": """
                import multiprocessing, sys

                def work():
                    import late
                    return "script", late.NAME

                if __name__ == "__main__":
                    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                        print(*pool.apply(work))
            """,
            "late.py": "NAME = 'module'",
        }
    )
    project.freeze()
    project.write({"train.py": "(", "late.py": "("})
    assert project.output("train.py", method) == "script module"


@pytest.mark.parametrize("flags", [[], ["-P"], ["-u", "-X", "utf8"]])
def test_edited_script_starts_as_python_would_have_started_it(project, flags):
    project.write(
        {
            "bin/train": """
                "The script's own text."
                import sys, traceback
                print(sys.argv, sys.path, __name__, __file__, __doc__, __spec__, __package__, __cached__)
                print(sorted(globals()), vars(sys.modules["__main__"]) is globals(), traceback.format_stack())
                sys.exit(3)
            """
        }
    )
    (project / "link").symlink_to("bin/train")
    command = [*flags, "./link", "--rate", "2"]
    stock = project.output(*command, status=3)
    project.freeze(main="link")
    (project / "link").unlink()
    project.write({"bin/train": "("})
    assert project.output(*command, status=3) == stock


def test_forked_child_moves_to_another_freeze_and_then_to_none(project):
    project.write({"train.py": "import late; print(__name__, 1, late.N)", "late.py": "N = 1"})
    first = project.freeze()
    project.write({"train.py": "import late; print(__name__, 2, late.N)", "late.py": "N = 2"})
    project.run_dir = project.tmp_path / "second"
    second = project.freeze()
    project.write({"train.py": "import late; print(__name__, 3, late.N)", "late.py": "N = 3"})
    parent = """if True:
        import json, os, sys
        from instep.source import _importer, _main

        for variables in json.loads(sys.argv[1]):
            if os.fork() == 0:
                os.environ.update(variables)
                _importer.install()
                _main.run_script("train.py")
                sys.exit()
            os.wait()
    """
    turns = json.dumps([first, second, dict.fromkeys(first, "")])
    for own in (first, dict.fromkeys(first)):
        printed = project.output("-c", parent, turns, env=own)
        assert printed.splitlines() == ["__main__ 1 1", "__main__ 2 2", "__main__ 3 3"]


def test_folder_that_the_script_puts_on_its_path_is_frozen_from_then_on(project):
    project.write(
        {
            "train.py": "import sys; sys.path.insert(0, '../common'); print(__import__(sys.argv[1]).N)",
            "../common/early.py": "N = 1",
            "../common/late.py": "N = 2",
        }
    )
    project.freeze()
    assert project.output("train.py", "early") == "1"
    project.write({"../common/late.py": "("})
    assert project.output("train.py", "late") == "2"


def test_file_loaded_by_its_path_is_frozen(project):
    project.write(
        {
            "train.py": """
                import importlib.util, pathlib, runpy
                spec = importlib.util.spec_from_file_location("config", pathlib.Path("my-configs/a.b.py"))
                spec.loader.exec_module(importlib.util.module_from_spec(spec))
                runpy.run_path("my-configs/a.b.py")
            """,
            "my-configs/a.b.py": "print('old')",
        }
    )
    project.freeze()
    project.write({"my-configs/a.b.py": "("})
    assert project.output() == "old\nold"


def test_editable_install_with_a_finder_of_its_own_is_frozen(project, monkeypatch):
    checkout, site = project.tmp_path / "my checkout", project.tmp_path / "site-packages"
    finder = f"""
        import importlib.util, os, sys

        class Finder:
            def find_spec(self, name, path, target=None):
                file = {str(checkout / "lib/__init__.py")!r}
                if name == "toolbox" and os.path.exists(file):
                    return importlib.util.spec_from_file_location(name, file)

        sys.meta_path.append(Finder())
    """
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    project.write(
        {
            checkout / "lib/__init__.py": "",
            checkout / "lib/late.py": "print('old')",
            site / "toolbox-1.dist-info/direct_url.json": json.dumps(origin),
            site / "toolbox-1.dist-info/top_level.txt": "toolbox\n",
            site / "toolbox_finder.py": finder,
            "train.py": "import toolbox_finder, toolbox.late",
        }
    )
    monkeypatch.setattr("sys.meta_path", list(sys.meta_path))
    exec((site / "toolbox_finder.py").read_text(), {})
    project.freeze(site)
    project.write({checkout / "lib/late.py": "("})
    assert project.output(env={"PYTHONPATH": site}) == "old"
    (checkout / "lib").rename(checkout / "toolbox")
    assert project.output(env={"PYTHONPATH": site}) == "old"


@pytest.mark.parametrize(
    "write",
    [
        "open('made.py', 'w').write(text)",
        "open('made.tmp', 'w').write(text); os.replace('made.tmp', 'made.py')",
    ],
)
@pytest.mark.parametrize("left_by_last_run", [{}, {"made.py": "print('stale')"}])
def test_module_that_the_program_writes_is_imported_as_written(project, write, left_by_last_run):
    project.write({"train.py": f"import os; text = 'print(42)'; {write}; import made", **left_by_last_run})
    project.freeze()
    assert project.output() == "42"
    assert project.output("-c", "import made") == "42"


def test_module_that_another_tool_makes_is_imported(project):
    project.write({"train.py": "import schema_pb2, made.inner"})
    project.freeze()
    project.write({"schema_pb2.py": "print(1)", "made/__init__.py": "", "made/inner.py": "print(2)"})
    assert project.output() == "1\n2"


def test_program_that_overwrites_a_running_module_changes_it_only_by_loading_it_again(project):
    project.write(
        {
            "train.py": """
                import importlib, inspect, subprocess, sys
                import rule
                inspect.getsource(rule)
                open("rule.py", "w").write("print('new', flush=True)")
                subprocess.run([sys.executable, "-c", "import rule"])
                print(inspect.getsource(importlib.reload(rule)))
            """,
            "rule.py": "print('old', flush=True)",
        }
    )
    project.freeze()
    assert project.output().splitlines() == ["old", "old", "new", "print('new', flush=True)"]


def test_new_files_hide_no_module(project):
    project.write({"train.py": "import colorsys, model; print(colorsys.ONE_THIRD)", "model.py": "print(1)"})
    project.freeze()
    time.sleep(0.05)  # the clock that dates files lags by a tick
    project.write({"colorsys.py": "(", "model/__init__.py": "("})
    assert project.output().split() == ["1", str(1 / 3)]


def test_bytecode_is_cached_but_never_stands_for_another_text(project):
    def set_to(number):
        project.write({"value.py": f"print({number})"})
        os.utime(project / "value.py", (1e9, 1e9))  # Python's cache sees no change

    project.write({"train.py": "import value", "other.py": ""})
    set_to(1)
    project.freeze()
    assert project.output() == "1"
    set_to(2)
    assert project.output() == "1"
    assert Project(project.tmp_path).output() == "2"  # unfrozen, which leaves bytecode
    assert project.output() == "1"

    time.sleep(max(0, (project / "other.py").stat().st_ctime + 3.1 - time.time()))
    project.run("-c", "import other")
    assert list(project.folder.glob("__pycache__/other.*.pyc"))


@pytest.mark.parametrize(
    "call", ["model.fit()", "threading.Thread(target=model.fit).start()", "model.warn()"]
)
def test_tracebacks_and_warnings_show_the_frozen_text(project, call):
    project.write(
        {
            "train.py": f"import threading, warnings, model\n{call}\n",
            "model.py": """
                import warnings
                def fit():
                    return 1 / 0  # old
                def warn():
                    warnings.warn("careful")  # old
            """,
        }
    )
    status = int(call == "model.fit()")
    stock = project.run(status=status).stderr
    project.freeze()
    project.write({"train.py": "new\n" * 9, "model.py": "new\n" * 9})
    shown = project.run(status=status).stderr.splitlines()
    assert "# old" in stock
    assert [line for line in shown if "has been edited" not in line] == stock.splitlines()


def test_deleted_run_directory_is_reported_and_the_live_files_take_over(project):
    project.write({"train.py": "import shutil, sys; shutil.rmtree(sys.argv[1]); import late", "late.py": ""})
    project.freeze()
    project.write({"late.py": "print('live')"})
    result = project.run("train.py", project.run_dir)
    assert result.stdout == "live\n"
    assert result.stderr.count("cannot read the frozen source") == 1
