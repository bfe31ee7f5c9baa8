"""Which files are saved, and what happens when they cannot be."""

import fcntl
import os
import sys

import pytest

from instep.launch._runs import RECORD, STATE
from instep.source._command import find_script
from instep.source._freeze import UNFROZEN, search_path_for


def test_project_is_saved_without_environments_clones_and_other_files(project):
    own = ["train.py", "kit/__init__.py", "kit/data/reader.py", "scripts/a/b/c.py", "../common/util.py"]
    foreign = [
        ".git/hooks/hook.py",
        "env/pyvenv.cfg",
        "env/bin/activate_this.py",
        "conda/conda-meta/history",
        "conda/lib/python3.11/os.py",
        "lib/site-packages/numpy/__init__.py",
        "other-clone/.git/HEAD",
        "other-clone/setup.py",
        "../target/six.py",
        "../target/six-1.dist-info/RECORD",
        "kit/weights.bin",
    ]
    project.write(dict.fromkeys(own + foreign, ""))
    os.mkfifo(project / "pipe.py")
    project.freeze(project / "../common", project / "../target", project / "lib/site-packages", "/no/such")
    assert set(project.saved()) == set(own)

    project.write({"../target/six.py": "print('live')"})
    assert project.output("-c", "import six", env={"PYTHONPATH": project / "../target"}) == "live"
    assert sorted(os.listdir(project.run_dir / "frozen-source")) == ["launch.tar", "origin.json"]


def test_data_folder_is_not_read_through_but_its_modules_are_frozen_on_first_use(project):
    images = {f"data/{label}/{number}.jpg": "" for label in range(250) for number in range(2)}
    project.write({"train.py": "import importlib; importlib.import_module('data.99.tool')", **images})
    project.write({"data/99/tool.py": "print('old')", "tools/plot.py": ""})
    project.freeze()
    assert set(project.saved()) == {"train.py", "tools/plot.py"}
    assert project.output() == "old"
    project.write({"data/99/tool.py": "("})
    assert project.output() == "old"


def test_links_lead_where_they_led_at_launch(project):
    project.write({"train.py": "import kit.part", "../v1/part.py": "print(1)", "../v2/part.py": "print(2)"})
    (project / "kit").symlink_to("../v1")
    (project / "up").symlink_to("..")
    (project / "loop").symlink_to("loop")
    project.freeze()
    assert set(project.saved()) == {"train.py", "../v1/part.py"}
    (project / "kit").unlink()
    (project / "kit").symlink_to("../v2")
    assert project.output() == "1"


def test_repeated_freeze_shares_the_archive_until_a_text_changes(project):
    def freeze_in(name):
        project.run_dir = project.tmp_path / name
        project.freeze()
        return (project.run_dir / "frozen-source/launch.tar").stat().st_ino

    project.write({"train.py": "print(1)"})
    first = freeze_in("first")
    assert freeze_in("same") == first
    project.write({"train.py": "print(2)"})
    edited = freeze_in("edited")
    assert edited != first and project.output() == "2"
    project.write({"added.py": ""})
    assert freeze_in("added") != edited and "added.py" in project.saved()


def test_source_of_the_oldest_ended_runs_goes_when_all_of_it_passes_a_gibibyte(project, instep, tmp_path):
    runs, names = tmp_path / "state/instep/runs", ["old", "live", "resumable", "chosen", "recent"]
    archives = {name: runs / name / "frozen-source/launch.tar" for name in names}
    for age, (name, archive) in enumerate(archives.items()):
        project.write({archive: "", runs / name / RECORD: ""})
        os.truncate(archive, 600 << 20)
        os.utime(archive, (age, age))
    (runs / "resumable" / STATE).touch()
    (runs / "chosen").symlink_to((runs / "chosen").rename(tmp_path / "elsewhere"))
    project.write({"train.py": "", "tables.py": "#" * (3 << 20)})
    with (runs / "live" / RECORD).open() as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        result = instep("run", project / "train.py")
    assert [name for name, archive in archives.items() if not archive.exists()] == ["old"]
    assert (result.run_dir / "frozen-source/launch.tar").exists() and (runs / "old" / RECORD).exists()


@pytest.mark.parametrize("excess", ["20000 Python files", "256 MiB of Python files"])
def test_project_past_a_limit_is_told_so_and_runs_unfrozen(project, instep, excess):
    project.write({"train.py": "print('trained')", "big.py": ""})
    if "MiB" in excess:
        os.truncate(project / "big.py", 2**28)
    else:
        for number in range(20_000):
            os.link(project / "big.py", project / f"m{number}.py")
    result = instep("run", project / "train.py")
    assert (result.status, result.stdout) == (0, "trained\n")
    assert f"not frozen, since there are more than {excess} in {project.folder}" in result.stderr


def test_added_folder_past_a_limit_is_reported_once_and_stays_live(project):
    project.write({"train.py": "import sys; sys.path.append('../big'); import late", "../big/table.py": ""})
    project.write({"../big/late.py": "print('old')"})
    os.truncate(project / "../big/table.py", 2**28)
    project.freeze()
    assert "big' is not frozen, since there are more than 256 MiB" in project.run().stderr
    project.write({"../big/late.py": "print('live')"})
    second = project.run()
    assert (second.stdout, second.stderr) == ("live\n", "")


def test_source_that_cannot_be_saved_is_reported(project, capsys):
    project.write({"train.py": "", project.run_dir: "a file is in the way"})
    assert project.freeze() == UNFROZEN
    assert f"cannot be saved in {project.run_dir}: Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "script", "run_directly"),
    [
        ("python train.py --config other.py", "train.py", True),
        ("/usr/bin/python3.12 -u -W ignore -Xfrozen_modules=off -- launcher", "launcher", True),
        ("python -um torch.distributed.run train.py", "train.py", False),
        ("python -m launcher", None, False),
        ("accelerate launch missing.py train.py", "train.py", False),
        ("bash launcher", None, False),
    ],
)
def test_script_is_found_in_a_command(project, monkeypatch, command, script, run_directly):
    project.write({"train.py": "", "other.py": "", "launcher": ""})
    monkeypatch.chdir(project.folder)
    assert find_script(command.split()) == (script, run_directly)


def test_working_directory_is_frozen_only_if_the_command_can_import_from_it(project, monkeypatch):
    project.write({"bin/train.py": ""})
    monkeypatch.chdir(project.folder)
    assert os.curdir not in search_path_for([sys.executable, "bin/train.py"])
    assert os.curdir in search_path_for([sys.executable, "-m", "bin.train"])
