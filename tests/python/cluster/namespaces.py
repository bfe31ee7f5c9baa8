"""Gives each host a network, a name and an /etc/hosts of its own, joined by a switch that can be cut.

    first, second = network.start(2)
    network.partition(second)    # its packets vanish, as when a cable is pulled
    network.heal()

Nothing here touches the machine's own network. The namespaces have no names: each lasts as long as a process
that reads our pipe, so they go even if the test is killed.
"""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import pytest

from cluster.hosts import Host, Hosts

_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_TOOLS = {"ip": "iproute2", "nft": "nftables", "unshare": "util-linux", "nsenter": "util-linux"}


@functools.cache
def _obstacle() -> str:
    if missing := {package for tool, package in _TOOLS.items() if not shutil.which(tool, path=_PATH)}:
        return f"network namespaces need the packages {', '.join(sorted(missing))}"
    probe = "ip link add name near type veth peer name far && ip link add name switch type bridge"
    made = subprocess.run(
        ["unshare", "--net", "--uts", "--mount", "sh", "-c", f"{probe} && nft add table bridge probe"],
        env=os.environ | {"PATH": _PATH},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if made.returncode != 0:
        return f"network namespaces need root, with veth, bridge and nftables: {made.stderr.strip()}"
    return ""


def require_namespaces() -> None:
    if obstacle := _obstacle():
        pytest.skip(obstacle)


class Machine:
    """With `own_pids`, whatever was started in it ends with it."""

    def __init__(self, *, own_pids: bool = False) -> None:
        pids = ["--pid", "--fork", "--kill-child", "--mount-proc"] if own_pids else []
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", *pids, "env", "--ignore-signal=CHLD", "cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self._holder.pid
        # Until it echoes, entering it would be entering the machine's own namespaces.
        self._holder.stdin.write(b"?")
        assert self._holder.stdout.read(1) == b"?", "the namespaces were not made"
        self._enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount"]
        if own_pids:
            self._enter.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")

    def entrance(self, folder: Path) -> list[str]:
        return [*self._enter, "env", f"--chdir={folder}"]

    def shell(self, script: str, *words: object) -> None:
        done = subprocess.run(
            [*self._enter, "sh", "-ec", script, "sh", *map(str, words)],
            env=os.environ | {"PATH": _PATH},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"

    def close(self) -> None:
        self._holder.communicate(timeout=60)


class Switch:
    """Machines by name, with the addresses 10.8.0.1, 10.8.0.2 and so on."""

    def __init__(self, folder: Path, *, own_pids: bool = False) -> None:
        require_namespaces()
        self._folder, self._own_pids = folder, own_pids
        self._machines: dict[str, Machine] = {}
        self._unlisted: set[str] = set()
        self._held = contextlib.ExitStack()
        folder.mkdir(exist_ok=True)
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._switch = self._held.enter_context(contextlib.closing(Machine()))
        self._switch.shell("ip link add name switch type bridge; ip link set switch up")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def machine(self, name: str) -> Machine:
        if name not in self._machines:
            machine = self._held.enter_context(contextlib.closing(Machine(own_pids=self._own_pids)))
            self._machines[name] = machine
            self._write_names()
            self._switch.shell(
                'ip link add name "$1" type veth peer name eth0 netns "$2";ip link set "$1" master switch up',
                self._port(name),
                machine.pid,
            )
            machine.shell(
                'ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up;'
                'echo "$2" >/proc/sys/kernel/hostname;'
                'mount --bind "$3/$2.hosts" /etc/hosts; mount --bind "$3/nsswitch.conf" /etc/nsswitch.conf',
                self.address(name),
                name,
                self._folder,
            )
        return self._machines[name]

    def address(self, name: str) -> str:
        return f"10.8.0.{self._number(name)}"

    def list_name(self, name: str, *, listed: bool) -> None:
        """Whether the other machines can resolve it."""
        self._unlisted = self._unlisted - {name} if listed else self._unlisted | {name}
        self._write_names()

    def partition(self, names: Sequence[str]) -> None:
        side = "{" + ", ".join(map(self._port, names)) + "}"
        rules = f"iifname {side} oifname != {side} drop; iifname != {side} oifname {side} drop;"
        chain = f"chain forward {{ type filter hook forward priority 0; {rules} }}"
        self._switch.shell('nft "$1"', f"flush ruleset; table bridge cut {{ {chain}; }}")

    def heal(self) -> None:
        self._switch.shell("nft flush ruleset")

    def _number(self, name: str) -> int:
        return list(self._machines).index(name) + 1

    def _port(self, name: str) -> str:
        return f"port{self._number(name)}"

    def _write_names(self) -> None:
        for own in self._machines:
            others = [name for name in self._machines if name != own and name not in self._unlisted]
            # As on Debian, a machine's own name leads to loopback.
            lines = ["127.0.0.1 localhost", f"127.0.1.1 {own}", *(f"{self.address(n)} {n}" for n in others)]
            path = self._folder / f"{own}.hosts"
            path.touch()
            with path.open("r+") as file:  # in place, and never empty, since it is mounted and in use
                file.write("".join(f"{line}\n" for line in lines))
                file.truncate()


class Network(Hosts):
    address = "host0"

    def __init__(self, tmp_path: Path) -> None:
        super().__init__(tmp_path)
        self.switch = self._held.enter_context(Switch(tmp_path / "switch"))
        self.switch.machine(self.address)

    def partition(self, *hosts: Host) -> None:
        """These reach each other, and no other host. It takes the place of an earlier partition."""
        self.switch.partition([host.name for host in hosts])

    def heal(self) -> None:
        self.switch.heal()

    def power_off(self, host: Host) -> None:
        """Unlike `kill` alone, this leaves the host's connections open at their other ends, until `heal`."""
        self.partition(host)
        host.kill()

    def _entrance(self, name: str) -> Sequence[str]:
        return self.switch.machine(name).entrance(self.folder(name))
