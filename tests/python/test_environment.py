"""What the ranks find in their environment, compared with torchrun."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness

OURS = ("INSTEP_", "_INSTEP_", "HARNESS_")

# A shell, so that no interpreter adds variables of its own.
DUMP = ["--no-python", "sh", "-c", 'cat /proc/self/environ > "environment-${local_rank}"']


def environments(folder: Path) -> list[dict[str, str]]:
    files = sorted(folder.glob("environment-*"))
    ranks = [dict(item.split("=", 1) for item in file.read_text().split("\0") if item) for file in files]
    for file in files:
        file.unlink()
    return ranks


def run_torchrun(tmp_path: Path, flags: list[str], variables: harness.Variables) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", *flags, *DUMP]
    environment = harness.environment(tmp_path, variables)
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, capture_output=True, timeout=90)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--nproc-per-node 2", {"OMP_NUM_THREADS": None, "TORCH_NCCL_ASYNC_ERROR_HANDLING": None}),
        ("--signals-to-handle SIGTERM,SIGUSR1 --rdzv_id trial", {"OMP_NUM_THREADS": None, "RANK": "9"}),
        (
            "--role actor --virtual-local-rank",
            {
                "PET_NPROC_PER_NODE": "3",
                "OMP_NUM_THREADS": "4",
                "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
                "CUDA_VISIBLE_DEVICES": "7, 5,3,1",
            },
        ),
    ],
    ids=["defaults", "one rank", "settings"],
)
def test_ranks_get_every_variable_that_torchrun_gives(instep, tmp_path, flags, variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*flags.split(), "--master-port", str(port), "--log-dir", str(tmp_path / "logs")]
    run_torchrun(tmp_path, flags, variables)
    theirs = environments(tmp_path)
    assert instep("run", *flags, *DUMP, env=variables).status == 0
    ours = environments(tmp_path)

    def comparable(rank: dict[str, str]) -> set[tuple[str, str]]:
        # Each run's log folder has a random suffix.
        rank["TORCHELASTIC_ERROR_FILE"] = re.sub(r"_\w{8}/attempt", "/", rank["TORCHELASTIC_ERROR_FILE"])
        return {(name, value) for name, value in rank.items() if not name.startswith(OURS)}

    assert theirs
    # Only the differences, so that a failure does not print the whole environment.
    differences = [comparable(a) ^ comparable(b) for a, b in zip(ours, theirs, strict=True)]
    assert differences == [set()] * len(theirs)


def test_runs_at_the_same_time_get_ports_and_ids_of_their_own(start_instep):
    report = "echo $MASTER_ADDR $MASTER_PORT $INSTEP_RUN_ID $TORCHELASTIC_RUN_ID; exec sleep 60"
    runs = [start_instep("run", "--nproc-per-node", 2, "--no-python", "sh", "-c", report) for _ in range(2)]
    seen = []
    for run in runs:
        run.wait_for("127.0.0.1 ", count=2)
        (agreed,) = set(run.stdout.splitlines())
        seen.append(agreed.split()[1:])
        assert seen[-1][1] == run.run_dir.name
    assert all(first != second for first, second in zip(*seen, strict=True))


def test_torch_finds_the_store_and_records_its_error_in_the_error_file(instep, script):
    train = script("""
        import torch.distributed as dist
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            dist.init_process_group("gloo")
            raise ValueError(f"world of {dist.get_world_size()}")

        main()
    """)
    (error_file,) = instep("run", train).run_dir.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(error_file.read_text())["message"]["message"] == "ValueError: world of 1"


def test_watch_sets_no_rank_variables_and_leaves_torchruns_alone(instep, tmp_path):
    variables = {"PET_NNODES": "2", "PET_MAX_RESTARTS": "3", "OMP_NUM_THREADS": None}
    result = instep("watch", "--", "sh", "-c", "cat /proc/self/environ > environment-0", env=variables)
    (seen,) = environments(tmp_path)
    added = seen.keys() - harness.environment(tmp_path, variables).keys() - {"PWD"}
    assert {name for name in added if not name.startswith(OURS)} == set()
    assert (seen["INSTEP_RUN_ID"], seen["PET_MAX_RESTARTS"]) == (result.run_dir.name, "3")


def test_nested_run_gets_an_id_and_a_directory_of_its_own(instep, tmp_path):
    inner = [sys.executable, "-m", "instep", "run", "--no-python", "printenv", "INSTEP_RUN_ID"]
    result = instep("watch", *inner, env={"INSTEP_RUN_DIR": tmp_path / "outer", "INSTEP_RUN_ID": "cafe"})
    runs = tmp_path / "state/instep/runs"
    assert result.status == 0 and result.run_dir == tmp_path / "outer"
    assert not (runs / result.stdout.strip()).is_symlink()
    assert len(os.listdir(runs)) == 2 and "cafe" not in os.listdir(runs)
