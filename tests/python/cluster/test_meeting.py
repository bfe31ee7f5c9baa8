"""What a host makes of its flags, of Slurm's variables and of Kubeflow's, before it meets any other."""

import os
import socket

import pytest

from cluster.hosts import free_port
from instep.cli import _hosts, _run
from instep.cli._parser import parse
from instep.launch import _network, _slurm
from instep.launch._meeting import take_seat
from instep.launch._messages import LaunchError, UsageError

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[08-10]",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "1",
    "SLURMD_NODENAME": "gpu09",
}


@pytest.fixture
def meeting(monkeypatch):
    monkeypatch.setattr(_slurm, "address_of", lambda node: node)  # these nodes are not to be looked up

    def read(flags="", **variables):
        for name in [name for name in os.environ if name.startswith(("INSTEP_", "PET_", "SLURM"))]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return _hosts.meeting_from(parse(_run.SYNTAX, [*flags.split(), "train.py"]), 1)

    return read


def facts(meeting):
    return meeting.address, meeting.min_hosts, meeting.max_hosts, meeting.node_rank, meeting.coordinates


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nnodes 2", ("127.0.0.1:29500", 2, 2, 0, True)),
        ("--nnodes=4 --node_rank=3 --master_addr=a --master_port=9", ("a:9", 4, 4, 3, False)),
        ("--nnodes 2 --node-rank 0 --rdzv-endpoint [::1]:9 --master-port 8", ("[::1]:9", 2, 2, 0, True)),
        ("--nnodes 2:5 --rdzv-backend c10d --rdzv-endpoint a", ("a:29400", 2, 5, None, None)),
        ("--nnodes 2 --rdzv_backend c10d --rdzv_endpoint a:9 --node-rank 1", ("a:9", 2, 2, None, None)),
        ("--nnodes 1:2 --rdzv-backend c10d --rdzv-conf is_host=no", ("127.0.0.1:29400", 1, 2, None, False)),
    ],
)
def test_flags_mean_what_they_do_in_torchrun(meeting, flags, expected):
    assert facts(meeting(flags)) == expected


def test_kubeflows_variables_need_no_flag(meeting):
    fixed = meeting(
        PET_NNODES="3", PET_NODE_RANK="2", PET_MASTER_ADDR="job-master-0", PET_MASTER_PORT="23456"
    )
    assert facts(fixed) == ("job-master-0:23456", 3, 3, 2, False)
    elastic = meeting(
        PET_NNODES="1:3",
        PET_RDZV_BACKEND="c10d",
        PET_RDZV_ENDPOINT="job-worker-0:23456",
        PET_RDZV_ID="none",
        PET_RDZV_CONF="join_timeout=90,last_call_timeout=5,keep_alive_interval=2",
    )
    assert facts(elastic) == ("job-worker-0:23456", 1, 3, None, None)
    assert (elastic.join_timeout, elastic.last_call) == (90, 5)


def test_srun_gives_the_hosts_their_order_and_a_port_for_each_step(meeting):
    second = meeting(**SRUN)
    assert (second.endpoint.host, *facts(second)[1:]) == ("gpu08", 3, 3, 1, False)
    first = meeting(**SRUN | {"SLURM_NODEID": "0", "SLURM_PROCID": "0", "SLURMD_NODENAME": "gpu08"})
    assert first.coordinates and first.address == second.address
    assert meeting(**SRUN | {"SLURM_STEP_ID": "1"}).address != second.address
    assert facts(meeting("--nnodes 2:3 --master-port 9", **SRUN)) == ("gpu08:9", 2, 3, 1, False)
    as_for_torchrun = meeting("--nnodes 3 --rdzv-backend c10d --rdzv-endpoint a:9", **SRUN)
    assert facts(as_for_torchrun) == ("a:9", 3, 3, None, None)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--standalone", {}),
        ("--nnodes 1", {}),
        ("--master-port 9", {}),
        ("", {"SLURM_STEP_ID": ""}),  # the batch script
        ("", {"SLURM_STEP_ID": str(0xFFFFFFFA)}),  # the shell of salloc
        ("", {"SLURM_PTY_PORT": "1"}),
        ("", {"SLURMD_NODENAME": "cpu1"}),  # a job that was submitted from the step
        ("", {"_INSTEP_SUPERVISOR": "outer"}),
    ],
)
def test_process_that_is_no_host_of_srun_runs_alone(meeting, flags, changes):
    assert meeting(flags, **SRUN | changes) is None


@pytest.mark.parametrize(
    ("flags", "changes", "named"),
    [
        ("", {"SLURM_STEP_NUM_TASKS": "24"}, "use --ntasks-per-node=1"),
        ("--nnodes 4", {}, "--nnodes asks for 4 hosts, and srun started 3 tasks"),
        ("", {"SLURM_STEP_NODELIST": "gpu[10-08]"}, "SLURM_STEP_NODELIST: the range 10-08 runs backwards"),
        ("", {"SLURM_STEP_NODELIST": "gpu[1"}, "is not a list of nodes"),
    ],
)
def test_step_that_does_not_fit_is_refused(meeting, flags, changes, named):
    with pytest.raises(UsageError, match=named):
        meeting(flags, **SRUN | changes)


def test_lists_of_nodes_expand_as_in_slurm():
    names = " ".join(_slurm.node_names("a[08-10,15],r[1-2]n[9-10]-ib,b"))
    assert names == "a08 a09 a10 a15 r1n9-ib r1n10-ib r2n9-ib r2n10-ib b"


def test_first_host_with_the_endpoints_address_coordinates_and_listens_only_there(meeting):
    port = free_port()
    elastic = meeting(f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint localhost:{port}")
    with take_seat(elastic).store_socket as store:
        assert store.getsockname() == ("127.0.0.1", port)
        assert take_seat(elastic).store_socket is None
        with pytest.raises(
            LaunchError, match=f"in use by pid {os.getpid()} .*give this host its --node-rank"
        ):
            take_seat(meeting(f"--nnodes 2 --master-port {port}"))


def test_name_that_never_resolves_ends_the_wait(meeting, monkeypatch, capsys):
    monkeypatch.setattr(_network, "resolve", lambda _: [])
    with pytest.raises(LaunchError, match=r"PET_MASTER_ADDR: the name 'pod' did not resolve in 0.1 s"):
        take_seat(meeting("--nnodes 2 --rdzv-conf join_timeout=0.1", PET_MASTER_ADDR="pod"))
    assert "waiting for the name 'pod'" in capsys.readouterr().err


def test_hosts_own_name_is_made_fit_for_a_folder_and_a_terminal(monkeypatch):
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "../a\x1bb")
    assert _hosts.name_from(parse(_run.SYNTAX, [])) == "_._a_b"
