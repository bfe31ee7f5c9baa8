"""A real Slurm in namespaces of its own, with its own configuration, state and munge key."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import harness
from cluster.namespaces import Switch

_HEAD = "head"
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={head}({head_address})
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=30
KillWait=60
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, switch: Switch, folder: Path, work: Path, variables: dict[str, str]) -> None:
        self.work = work  # where jobs are submitted, on a disk that all nodes share
        self._switch, self._folder, self._variables = switch, folder, variables

    def call(self, *command: object, env: dict[str, str] | None = None, check: bool = True) -> str:
        """Runs a command on the head node, and returns all that it printed."""
        done = subprocess.run(
            [*self._switch.machine(_HEAD).entrance(self.work), *map(str, command)],
            env=self._variables | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        )
        assert done.returncode == 0 or not check, f"{command}: {done.stdout}\n{self.logs()}"
        return done.stdout

    def job(self, job_id: str) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job_id)))

    def logs(self) -> str:
        return "".join(f"--- {log.name}\n{log.read_text()[-2000:]}" for log in self._folder.glob("*.log"))


@contextlib.contextmanager
def running_slurm(tmp_path: Path, nodes: Sequence[str]) -> Iterator[Slurm]:
    daemons: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as held:
        # A short path, since it holds sockets.
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        held.callback(lambda: [daemon.wait(60) for daemon in daemons])
        switch = held.enter_context(Switch(tmp_path / "switch", own_pids=True))
        for name in (_HEAD, *nodes):
            switch.machine(name)
        _configure(folder, switch, nodes)
        variables = harness.environment(tmp_path, {"SLURM_CONF": folder / "slurm.conf"})
        variables["PATH"] += ":/usr/sbin"

        def start(name: str, *command: str) -> None:
            assert shutil.which(command[0], path=variables["PATH"]), "`make test-slurm` installs Slurm"
            with (folder / f"{name}-{command[0]}-output.log").open("wb") as log:
                words = [*switch.machine(name).entrance(folder), *command]
                daemons.append(
                    subprocess.Popen(words, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                )

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(_HEAD, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        harness.eventually((folder / "munge.socket").exists)
        start(_HEAD, "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D", "-N", node)
        work = tmp_path / "work"
        work.mkdir()
        slurm = Slurm(switch, folder, work, variables)
        try:
            harness.eventually(
                lambda: slurm.call("sinfo", "-Nho%T", check=False).split() == ["idle"] * len(nodes), 60
            )
            yield slurm
        finally:
            print(slurm.logs())  # shown if the test fails


def _configure(folder: Path, switch: Switch, nodes: Sequence[str]) -> None:
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    (folder / "state").mkdir()
    lines = "\n".join(f"NodeName={node} NodeAddr={switch.address(node)} CPUs=2" for node in nodes)
    text = _CONFIGURATION.format(folder=folder, head=_HEAD, head_address=switch.address(_HEAD), nodes=lines)
    (folder / "slurm.conf").write_text(text)
    # No cgroup is used, and the plugin for version 2 would ask the machine's systemd for one all the same.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
