"""Frozen source under `instep run` and `instep watch`, edited from outside while the job runs."""

import sys
import tarfile

import pytest

# Tells the test that it has started, and waits until the test has made its edits.
PAUSE = """
def pause():
    import os, time

    print("paused", flush=True)
    while not os.path.exists(os.environ["EDITED"]):
        time.sleep(0.01)
"""


@pytest.fixture
def run_and_edit(project, start_instep, tmp_path):
    def run(*arguments, edit, paused=1, env=None):
        project.write({"editor.py": PAUSE})
        variables = {"EDITED": tmp_path / "edited", **(env or {})}
        running = start_instep(*arguments, cwd=project.folder, env=variables)
        running.wait_for("paused", count=paused, timeout=100)
        edit()
        variables["EDITED"].touch()
        return running.wait(100)

    return run


@pytest.mark.timeout(240)
def test_file_renamed_between_epochs_does_not_end_training(project, run_and_edit):
    project.write(
        {
            "features.py": "def scale(row): return row * 2",
            "train.py": """
                import sys
                import torch
                import torch.distributed as dist
                from torch.utils.data import DataLoader

                import features
                from editor import pause

                def collate(numbers):
                    return features.scale(torch.tensor(numbers))

                def train(rank, rendezvous):
                    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
                    # One worker is enough to show it, and each imports torch.
                    loader = DataLoader(range(4), 2, collate_fn=collate, num_workers=1 - rank)
                    total = torch.tensor(0)
                    pause()
                    for batch in loader:
                        total += batch.sum()
                    dist.all_reduce(total)
                    print(f"total {total}", flush=True)
                    dist.destroy_process_group()

                if __name__ == "__main__":
                    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
            """,
        }
    )

    def edit():
        (project / "features.py").rename(project / "preprocessing.py")
        project.write({"train.py": "half an edit ("})

    rendezvous = (project.tmp_path / "rendezvous").as_uri()
    result = run_and_edit("watch", sys.executable, "train.py", rendezvous, edit=edit, paused=2)
    assert (result.status, result.verdict) == (0, None), result.stderr
    assert result.stdout.count("total 24") == 2


LATE_IMPORT = {"train.py": "import editor; editor.pause(); import late", "late.py": "print('at launch')"}


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["run", "train.py"], {}, "at launch"),
        (["run", "-m", "train"], {}, "at launch"),
        (["run", "--run-path", "train.py"], {}, "at launch"),
        (["watch", "sh", "-c", f'"{sys.executable}" train.py'], {}, "at launch"),
        (["run", "--no-freeze", "train.py"], {}, "edited"),
        (["run", "--observe", "train.py"], {}, "edited"),
        (["watch", sys.executable, "train.py"], {"INSTEP_NO_FREEZE": "1"}, "edited"),
        (["watch", sys.executable, "-m", "instep", "run", "--no-freeze", "train.py"], {}, "edited"),
    ],
    ids=["script", "module", "run-path", "shell", "no-freeze", "observe", "variable", "nested"],
)
def test_late_import_gets_the_text_of_the_launch_unless_told_not_to(
    project, run_and_edit, arguments, env, expected
):
    project.write(LATE_IMPORT)
    result = run_and_edit(*arguments, env=env, edit=lambda: project.write({"late.py": "print('edited')"}))
    assert (result.status, result.stdout.splitlines()) == (0, ["paused", expected]), result.stderr
    assert ("late.py' has been edited" in result.stderr) == (expected == "at launch")


def test_restart_runs_the_script_of_the_launch(project, run_and_edit):
    first_fails = "int(os.environ['TORCHELASTIC_RESTART_COUNT']) or sys.exit(1)"
    project.write({"train.py": f"import editor, os, sys; editor.pause(); {first_fails}; print('finished')"})
    result = run_and_edit("run", "--max-restarts", 1, "train.py", edit=(project / "train.py").unlink)
    assert (result.status, result.stdout.split()) == (0, ["paused", "paused", "finished"]), result.stderr


def test_verdict_and_explain_show_the_frozen_lines(project, run_and_edit, instep):
    project.write(
        {
            "train.py": "import editor, model\neditor.pause()\nmodel.fit('as launched')\n",
            "model.py": "def fit(note):\n    raise ValueError('diverged')  # the line that ran\n",
        }
    )

    def edit():
        (project / "model.py").unlink()
        project.write({"train.py": "unrelated = 1\n" * 5})

    result = run_and_edit("run", "train.py", edit=edit)
    assert result.verdict["kind"] == "exception"
    assert "# the line that ran" in result.stderr
    explained = instep("explain").stdout
    assert "model.fit('as launched')" in explained
    assert "# the line that ran" in explained
    assert "unrelated" not in result.stderr + explained
    with tarfile.open(result.run_dir / "frozen-source/launch.tar") as saved:
        assert b"the line that ran" in saved.extractfile(str(project / "model.py")[1:]).read()
