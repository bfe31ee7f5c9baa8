"""`instep doctor` on a healthy host, and on hosts that are really broken."""

import contextlib
import re
import signal

import pytest

import harness
from cluster.namespaces import Machine, require_namespaces

# Rank 1 meets this fault in its all_reduce.
SABOTAGE = """
    import os, signal, sys

    def sabotage(frame, event, _):
        if event == "call" and frame.f_code.co_name == "all_reduce":
            FAULT

    def arm(event, arguments):
        if event == "open" and str(arguments[0]).endswith("reducing-1"):
            sys.setprofile(sabotage)

    sys.addaudithook(arm)
"""


def findings(result):
    """The level and the text of each check, by name."""
    assert "Traceback" not in result.stdout + result.stderr, result
    rows = re.findall(r"^(ok|warn|FAIL|skip) +(.+?) {2,}(.*(?:\n .*)*)", result.stdout, re.MULTILINE)
    return {name: (level, " ".join(text.split())) for level, name, text in rows}


def broken_torch(script, text="raise ImportError('libtorch_cpu.so: \\x1b[31mno such file')"):
    """It also spares the test the ranks."""
    script(text, "site/torch/__init__.py")
    return {"PYTHONPATH": script("__version__ = '2.99.0'", "site/torch/version.py").parents[1]}


def test_healthy_host_passes_with_a_broken_compiler_once_the_guard_is_built(instep, tmp_path):
    env = {"CXX": "false", "INSTEP_NPROC_PER_NODE": "0", "INSTEP_ON_VERDICT": "touch alerted"}
    result = instep("doctor", env=env, timeout=200)
    found = findings(result)
    assert result.status == 0, result.stdout
    assert {found[name][0] for name in ("torch", "guard", "GPUs", "all_reduce", "open files")} == {"ok"}
    assert found["compiler"][0] == "warn" and "false is too old or broken" in found["compiler"][1]
    assert not (tmp_path / "state").exists(), "the trial must not become the user's latest run"


def test_each_failure_says_how_to_mend_it(instep, script, tmp_path):
    (tmp_path / "file").touch()
    env = broken_torch(script) | {
        "CXX": "false",
        "INSTEP_CACHE_DIR": tmp_path / "cache",
        "GLOO_SOCKET_IFNAME": "nosuch0",
        "XDG_STATE_HOME": tmp_path / "file",
    }
    limits = ("prlimit", "--nofile=64:4096", "--fsize=1048576", "--as=2147483648")
    result = instep("doctor", env=env, through=limits)
    found = findings(result)
    assert result.status == 1
    for name, words in {
        "open files": "`ulimit -n 4096`",
        "file size": "`ulimit -f unlimited`",
        "memory": "`ulimit -v unlimited`",
        "run folder": "Set XDG_STATE_HOME",
        "host name": "'nosuch0', which is no interface of this host Unset it, or name one of lo",
        "torch": "libtorch_cpu.so: ?[31mno such file",
        "compiler": "install GCC 11 or Clang 14, or later, and name it in CXX",
    }.items():
        assert found[name][0] == "FAIL" and words in found[name][1], found[name]
    assert found["all_reduce"][0] == "skip"
    assert "\x1b" not in result.stdout


def test_import_and_compiler_that_hang_are_ended(instep, script, tmp_path):
    env = broken_torch(script, "import time; time.sleep(600)")
    env |= {"CXX": "sh -c 'sleep 600'", "INSTEP_CACHE_DIR": tmp_path / "cache"}
    found = findings(instep("doctor", "--time-limit", 1, env=env))
    assert found["torch"][0] == "FAIL" and "importing it takes over 1 s" in found["torch"][1]
    assert found["compiler"] == ("FAIL", "the compiler gave no answer in 1 s; name another in CXX")


def test_signal_leaves_no_process_and_no_file(start_instep, script, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    env = broken_torch(script, "import time; open('importing', 'w'); time.sleep(600)")
    running = start_instep("doctor", env=env | {"TMPDIR": scratch})
    harness.eventually((tmp_path / "importing").exists)
    running.process.send_signal(signal.SIGTERM)
    assert running.wait().status == 128 + signal.SIGTERM
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("entry", "level", "words"),
    [
        ("", "warn", "nameless does not resolve"),
        ("10.8.0.9 nameless", "warn", "10.8.0.9, which is not this host's"),
        ("127.0.0.1 nameless", "ok", "nameless is 127.0.0.1"),  # the remedy
    ],
)
def test_host_name_is_looked_up(instep, script, tmp_path, entry, level, words):
    require_namespaces()
    files = script(f"127.0.0.1 localhost\n{entry}\n", "hosts"), script("hosts: files\n", "nsswitch.conf")
    with contextlib.closing(Machine()) as machine:
        machine.shell(
            'hostname nameless; ip link set lo up; mount --bind "$1" /etc/hosts; '
            'mount --bind "$2" /etc/nsswitch.conf',
            *files,
        )
        found = findings(instep("doctor", env=broken_torch(script), through=machine.entrance(tmp_path)))
    assert found["host name"][0] == level and words in found["host name"][1]
    assert ("/etc/hosts" in found["host name"][1]) == (level != "ok")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "two ranks were still in all_reduce after 90 s"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"),
        ("sys.setprofile(None); frame.f_locals['tensor'][5] += 1", "all_reduce gave wrong sums"),
    ],
)
def test_all_reduce_that_hangs_crashes_or_miscounts_fails(instep, script, fault, words):
    site = script(SABOTAGE.replace("FAULT", fault), "site/sitecustomize.py").parent
    result = instep("doctor", "--time-limit", 90, env={"PYTHONPATH": site}, timeout=230)
    level, text = findings(result)["all_reduce"]
    assert (result.status, level) == (1, "FAIL") and words in text and "--transport gloo" in text
