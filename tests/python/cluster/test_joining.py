"""How hosts come together, and who is kept out. The ranks are shells, which start quickly."""

import contextlib
import random
import re
import socket
import struct
import threading

import harness
from cluster.hosts import free_port

TOKEN = "a-token-for-this-test"
SHELL = ("--no-python", "sh", "-c")


def test_awaited_hosts_are_named_and_those_that_differ_are_told_how(hosts):
    hosts.write("rate = 1")
    show = 'echo "$RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $LOCAL_RANK token=$INSTEP_TOKEN"; env >&2'
    flags = ["--run-dir", hosts.shared, "--tee", 3, "--log-line-prefix-template", "${hostname} ${rank}: "]
    first, second = hosts.start(
        2, *flags, ranks=2, nnodes=3, command=(*SHELL, show), env={"INSTEP_TOKEN": TOKEN}
    )
    for host in (first, second):
        host.wait_for("2 of 3 hosts have come: host0 and host1; node rank 2 is missing")

    changes = ["--nproc-per-node", 1, "--max-restarts", 2, "--nnodes", 4]
    odd = hosts.add(*changes, name="odd", node_rank=2, files={"train.py": "rate = 2"})
    strangers = [
        hosts.add(name=name, node_rank=2, env={"INSTEP_TOKEN": token})
        for name, token in (("without", None), ("other", "another"))
    ]
    refused = odd.wait()
    assert (refused.status, refused.stdout) == (1, "")
    first.wait_for("odd cannot join")
    for text in (refused.stderr, first.stderr):
        assert "--nproc-per-node: 1 on odd, but 2 on host0" in text
        assert "--nnodes: 4 on odd, but 3 on host0" in text
        assert "--max-restarts: 2 on odd, but not given on host0" in text
        assert re.search(r"the frozen source: \w+ \(1 file\) on odd, but \w+ \(1 file\) on host0", text)
        assert "version" not in text
    for result in (stranger.wait() for stranger in strangers):
        assert (result.status, result.stdout) == (1, "") and "INSTEP_TOKEN differs" in result.stderr
    assert first.stdout == "" and not re.search("without|other", first.stderr)

    third = hosts.add(name="host2", node_rank=2, env={"INSTEP_TOKEN": TOKEN + "\n"})
    for place, result in enumerate(host.wait() for host in (first, second, third)):
        assert (result.status, result.run_dir) == (0, hosts.shared / f"hosts/host{place}")
        ranks = (2 * place, 2 * place + 1)
        expected = [f"host{place} {rank}: {rank}/6 {place}/3 {rank % 2} token=" for rank in ranks]
        assert sorted(result.stdout.splitlines()) == expected
    assert f"INSTEP_RUN_ID={first.events('started')[0]['run']}\n" in third.stderr
    assert [event["hosts"] for event in third.events("generation")] == [3]
    assert not [
        path for path in hosts.shared.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


def test_host_with_another_torch_or_instep_is_told_so(hosts):
    [first] = hosts.start(1, nnodes=2, command=(*SHELL, "true"))
    # Installing two versions of each would take minutes.
    harness.write_script(
        hosts.shared,
        """
        import dataclasses, instep
        instep.__version__ = "0.0.1"
        from instep.launch import _terms
        torch = _terms.find_torch()
        _terms.find_torch = lambda: dataclasses.replace(torch, version="2.11.9")
        """,
        "sitecustomize.py",
    )
    result = hosts.add("--no-freeze", env={"PYTHONPATH": hosts.shared}).wait()
    assert result.status == 1 and first.process.poll() is None
    assert "torch's version: 2.11.9 on host1, but 2." in result.stderr
    assert "instep's version: 0.0.1 on host1, but " in result.stderr


def test_join_timeout_names_what_is_missing(hosts):
    [coordinator] = hosts.start(1, "--rdzv-conf", "join_timeout=6", nnodes=3, command=(*SHELL, "echo ran"))
    nowhere = f"127.0.0.1:{free_port()}"
    lonely = hosts.add("--rdzv-endpoint", nowhere)
    for host, summary in (
        (coordinator, "only 1 of 3 hosts has come: host0; node ranks 1 and 2 are missing"),
        (lonely, f"no coordinator has answered at {nowhere}"),
    ):
        result = host.wait()
        assert (result.status, result.stdout, result.verdict["kind"]) == (1, "", "absent")
        assert summary in result.verdict["summary"] and summary in result.stderr


class Tap:
    """Passes a host's connections on to the store, and keeps what the host sends."""

    def __init__(self, store_port):
        self._store = ("127.0.0.1", store_port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._server.getsockname())
        self._sent = []
        threading.Thread(target=self._accept, daemon=True).start()

    def letters(self):
        streams = [bytes(stream) for stream in self._sent]
        # The store's protocol puts a value's length before it.
        starts = [
            (stream, found.start()) for stream in streams for found in re.finditer(b"instep\x01", stream)
        ]
        return [stream[at : at + struct.unpack_from("Q", stream, at - 8)[0]] for stream, at in starts]

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                host, store = self._server.accept()[0], socket.create_connection(self._store)
                self._sent.append(bytearray())
                for ends in ((host, store, self._sent[-1]), (store, host, bytearray())):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    @staticmethod
    def _pass_on(source, target, record):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_garbage_oversized_forged_and_replayed_messages_are_dropped_and_logged(hosts):
    from torch.distributed import TCPStore

    stop = hosts.shared / "stop"
    wait = f"echo began; until [ -e {stop} ]; do sleep 0.1; done; echo ended"
    [first] = hosts.start(1, nnodes=2, command=(*SHELL, wait), env={"INSTEP_TOKEN": TOKEN})
    first.wait_for("1 of 2 hosts")
    with contextlib.closing(Tap(hosts.port)) as tap:
        second = hosts.add("--rdzv-endpoint", tap.address)
        second.wait_for("began")
        *letters, _ = harness.eventually(lambda: len(found := tap.letters()) > 4 and found)
        seeded = random.Random(1)
        bad = {
            "garbage": [b"x", b"instep\x01", *(seeded.randbytes(size) for size in (70, 5000))],
            "oversized": [letters[-1] + bytes(5 << 20)],
            "unsigned": [letter[:-40] + bytes([letter[-40] ^ 1]) + letter[-39:] for letter in letters],
            "replayed": letters,
        }
        store = TCPStore("127.0.0.1", hosts.port)
        [sender] = struct.unpack_from("<Q", letters[0], len(b"instep\x01"))
        for mailbox in (0, sender):
            for letter in (letter for kind in bad.values() for letter in kind):
                store.queue_push(f"instep/mailbox/{mailbox}", letter)

        def dropped(host):
            events = host.events("dropped_messages")
            return {reason: sum(it["count"] for it in events if it["reason"] == reason) for reason in bad}

        expected = {reason: len(kind) for reason, kind in bad.items()}
        harness.eventually(
            lambda: all(sum(dropped(it).values()) >= sum(expected.values()) for it in hosts.all)
        )
        assert dropped(first) == dropped(second) == expected
        stop.touch()
        for result in hosts.wait():
            assert (result.status, result.stdout, result.verdict) == (0, "began\nended\n", None)
            assert result.stderr.count("dropped a message") == 1
