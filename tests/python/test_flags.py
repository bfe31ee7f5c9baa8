"""The command line: what is accepted, where values come from, and what is refused."""

import json
import os
import socket
import subprocess
import sys

import pytest

import harness
import instep as package
from instep.cli import _policy, _run, _watch
from instep.cli._main import main
from instep.cli._parser import parse
from instep.launch._devices import count_devices
from instep.launch._messages import LaunchError
from instep.launch._plan import Policy


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Returns the one line with which instep refuses a command. In this process, since there are many."""

    def refuse(command: str, **variables: str) -> str:
        for name in list(os.environ):
            if name.startswith(("INSTEP_", "PET_")):
                monkeypatch.delenv(name)
        for name, value in {"XDG_STATE_HOME": str(tmp_path / "state"), **variables}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(_run, "ensure_guard", lambda: pytest.fail("the command was accepted"))
        monkeypatch.setattr(_watch, "ensure_guard", lambda: pytest.fail("the command was accepted"))
        (tmp_path / "train.py").touch()
        assert main(command.split()) == 2
        printed = capsys.readouterr()
        assert printed.out == ""
        assert printed.err.startswith("instep: ") and printed.err.count("\n") == 1
        return printed.err

    return refuse


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_every_flag_of_torchrun_is_known_in_each_spelling():
    from torch.distributed.run import get_args_parser

    theirs = {spelling for action in get_args_parser()._actions for spelling in action.option_strings}
    ours = {spelling for flag in _run.SYNTAX.torchrun_flags for spelling in flag.spellings()}
    assert "--nproc_per_node" in theirs
    assert theirs - ours == {"-h", "--help"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nnodes 0", "--nnodes: '0' is not supported"),
        ("--nnodes=4:2", "--nnodes: '4:2' is not supported"),
        ("--nnodes 65 --nproc-per-node 256", "16640 ranks; a job has at most 16384"),
        ("--nnodes 2 --node-rank 2", "--node-rank: 2 is not one of 2 hosts"),
        ("--nnodes 2 --standalone", "--standalone is for one host"),
        ("--nnodes 2 --master-port 0", "--master-port: the other hosts cannot find a free port"),
        ("--nnodes 2 --rdzv-endpoint localhost", "the static backend needs a port"),
        ("--nnodes 2 --node-rank 1 --rdzv-conf is_host=1", "is_host contradicts node rank 1"),
        ("--nnodes 2 --node-rank 1 --master-addr 0.0.0.0", "0.0.0.0 names no host"),
        ("--rdzv-conf is_host=0", "the only host must serve the store"),
        ("--host-timeout 0", "--host-timeout: '0' is too short"),
        ("--host-name a/b", "--host-name: 'a/b' is not a host's name"),
        ("--nnodes x", "--nnodes: 'x'"),
        ("--node_rank 1", "--node_rank: 1 is not a host of a job on one; give --nnodes"),
        ("--max-restarts many", "--max-restarts: 'many' is not a whole number"),
        ("--numa-binding node", "--numa-binding: 'node' is not supported"),
        ("--logs-specs custom", "--logs-specs: 'custom' is not supported"),
        ("--rdzv-backend etcd", "--rdzv-backend: 'etcd' is not supported"),
        ("--rdzv-conf store_type=file", "store_type=file, which is not supported"),
        ("--rdzv-conf timeout", "--rdzv-conf: 'timeout'"),
        ("--rdzv-endpoint localhost", "--rdzv-endpoint: the static backend needs a port"),
        ("--event-log-handler console", "--event-log-handler: 'console' is not supported"),
        ("--print-completion zsh", "--print-completion: 'zsh' is not supported"),
        ("--run-path --start-method fork", "--start-method: 'fork' is not supported"),
        ("--nproc-per-node 257", "1 to 256"),
        ("--nproc-per-node 0", "--nproc-per-node: '0'"),
        ("--nproc-per-node tpu", "--nproc-per-node: 'tpu'"),
        ("--master-port 70000", "--master-port: '70000'"),
        ("-t 4", "-t: '4'"),
        ("--redirects 0:1,", "--redirects: '0:1,'"),
        ("--local-ranks-filter a", "--local-ranks-filter: 'a'"),
        ("--signals-to-handle SIGTERM,SIGNOPE", "'SIGNOPE' is unknown"),
        ("--signals-to-handle SIGKILL", "SIGKILL, which cannot be passed on"),
        ("--stall-timeout -1", "--stall-timeout: '-1'"),
        ("--stall-notice nan", "--stall-notice: 'nan'"),
        ("--transport mpi", "--transport: 'mpi' is not supported; use auto or gloo"),
        ("--observe=0", "--observe takes no value"),
        ("--role --standalone", "--role needs a value"),
        ("-m --no-python", "-m and --no-python conflict"),
        ("--nproc 2", "no flag --nproc; did you mean --nproc-per-node?"),
        ("--frobnicate", "no flag --frobnicate"),
    ],
)
def test_flag_that_is_wrong_or_not_supported_is_refused_by_name(refusal, flags, named):
    assert named in refusal(f"run {flags} train.py")


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("", "name a command"),
        ("launch", "no command 'launch'"),
        ("train.py", "`instep run train.py ...`"),
        ("run", "name a script"),
        ("run --role", "--role needs a value"),
        ("run missing.py", "cannot find the script 'missing.py'"),
        ("run .", "no __main__.py"),
        ("run sh", "use --no-python"),
        ("run -m missing.module", "cannot find the module 'missing.module'"),
        ("run --no-python missing-program", "cannot find the program 'missing-program'"),
        ("run --no-python ./train.py", "not executable"),
        ("watch --", "name a command"),
        ("watch missing-program", "cannot find the program 'missing-program'"),
        ("watch --nproc-per-node 2 true", "`instep watch` has no flag --nproc-per-node"),
        ("watch --max-restarts=-1 true", "--max-restarts: '-1' is not a whole number"),
        ("build now", "takes no arguments"),
        ("demo now", "takes no arguments"),
        ("explain 0123", "'0123' is no run id"),
    ],
)
def test_command_that_cannot_start_says_why(refusal, command, named):
    assert named in refusal(command)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PET_NNODES", "two"),
        ("INSTEP_NPROC_PER_NODE", "many"),
        ("INSTEP_OBSERVE", "perhaps"),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "soon"),
        ("PYTHON_EXEC", "missing-python"),
    ],
)
def test_bad_value_names_its_variable(refusal, variable, value):
    assert refusal("run train.py", **{variable: value}).startswith(f"instep: {variable}: ")


def test_virtual_local_rank_needs_a_device_for_each_rank(refusal):
    line = refusal("run --virtual-local-rank --nproc-per-node 3 train.py", CUDA_VISIBLE_DEVICES="4,5")
    assert "CUDA_VISIBLE_DEVICES is '4,5'" in line


@pytest.mark.parametrize(
    ("flags", "variables", "role"),
    [
        (["--role", "flag"], {"INSTEP_ROLE": "ours", "PET_ROLE": "theirs"}, "flag"),
        ([], {"INSTEP_ROLE": "ours", "PET_ROLE": "theirs"}, "ours"),
        ([], {"INSTEP_ROLE": "", "PET_ROLE": "theirs"}, "theirs"),
        (["--nnodes=1"], {"PET_NNODES": "not even read"}, "default"),
    ],
)
def test_flag_beats_our_variable_which_beats_torchruns(instep, flags, variables, role):
    result = instep("run", *flags, "--no-python", "printenv", "ROLE_NAME", env=variables)
    assert result.stdout == f"{role}\n"


@pytest.mark.parametrize("syntax", [_run.SYNTAX, _watch.SYNTAX], ids=["run", "watch"])
def test_own_flags_and_their_variables_make_the_policy(monkeypatch, syntax):
    monkeypatch.setattr(os, "environ", {})
    assert _policy.policy_from(parse(syntax, ["x"])) == Policy()
    wanted = Policy("gloo", stall_notice=1.5, stall_timeout=0, observe=True, on_verdict="page")
    flags = "--transport gloo --stall_notice=1.5 --stall-timeout 0 --observe --on-verdict page"
    assert _policy.policy_from(parse(syntax, [*flags.split(), "--no-warm", "--no-freeze", "x"])) == wanted
    os.environ.update(
        INSTEP_TRANSPORT="gloo",
        INSTEP_STALL_NOTICE="1.5",
        INSTEP_STALL_TIMEOUT="0",
        INSTEP_OBSERVE="true",
        INSTEP_ON_VERDICT="page",
    )
    assert _policy.policy_from(parse(syntax, ["x"])) == wanted


def test_everything_after_the_script_is_the_scripts(instep, script):
    arguments = ["--", "--nnodes", "9", "-h", "", "-m", "a b", "--"]
    result = instep("run", script("import json, sys; print(json.dumps(sys.argv[1:]))"), *arguments)
    assert json.loads(result.stdout) == arguments


@pytest.mark.parametrize(
    "how",
    [["pkg/train.py"], ["-m", "pkg.train"], ["--run-path", "pkg/train.py"], ["--no-python", "pkg/train.py"]],
    ids=" ".join,
)
def test_each_kind_of_program_runs_as_main_with_its_rank_in_the_macro(instep, script, how):
    text = f"#!{sys.executable}\nimport sys; print(__name__, sys.argv[0][-8:], *sys.argv[1:])"
    script(text, "pkg/train.py").chmod(0o755)
    result = instep("run", "--nproc_per_node=2", *how, "--gpu=${local_rank}", "${other}")
    assert sorted(result.stdout.splitlines()) == [f"__main__ train.py --gpu={n} ${{other}}" for n in (0, 1)]


def test_python_exec_chooses_the_interpreter_which_is_unbuffered(instep, script):
    script("")
    assert instep("run", "train.py", "x", env={"PYTHON_EXEC": "echo"}).stdout == "-u train.py x\n"


def test_cpu_counts_the_cores_that_we_may_use(instep):
    one_core = {min(os.sched_getaffinity(0))}
    command = ["run", "--nproc-per-node", "cpu", "--no-python", "printenv", "WORLD_SIZE"]
    assert instep(*command, preexec_fn=lambda: os.sched_setaffinity(0, one_core)).stdout == "1\n"


def test_auto_falls_back_to_the_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_devices("auto") == len(os.sched_getaffinity(0))


def test_devices_are_counted_by_torch_or_refused_with_its_reason(script, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    fake = """
        print("a greeting")
        class cuda:
            is_available, device_count = lambda: {0} > 0, lambda: {0}
        accelerator = cuda
    """
    script(fake.format(100), "torch.py")
    assert count_devices("gpu") == count_devices("auto") == 100
    script(fake.format(0), "torch.py")
    with pytest.raises(LaunchError, match="torch sees no GPU"):
        count_devices("gpu")
    script("raise ImportError('no driver')", "torch.py")
    with pytest.raises(LaunchError, match="ImportError: no driver"):
        count_devices("auto")


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ("--master-port {}", "127.0.0.1"),
        ("--master_addr 127.0.0.2 --master_port {}", "127.0.0.2"),
        ("--master-addr 0.0.0.0 --master-port {}", "127.0.0.1"),
        ("--rdzv-endpoint localhost:{} --rdzv-conf timeout=60", "127.0.0.1"),
    ],
)
def test_store_listens_where_the_user_says_and_its_port_is_free_again_at_once(instep, script, flags, address):
    connect = script("""
        import os, socket
        store = socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
        print(*store.getpeername())
        os.dup(store.fileno())  # so that it stays open until the end
    """)
    port = free_port()
    for _ in range(2):
        assert instep("run", *flags.format(port).split(), connect).stdout == f"{address} {port}\n"


def test_port_in_use_names_its_owner(instep):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = instep("run", "--master-port", port, "--no-python", "true")
        standalone = instep("run", "--standalone", "--master-port", port, "--no-python", "true")
    assert result.status == 1 and result.run_dir is None
    assert f"port {port} is in use by pid {os.getpid()} (" in result.stderr
    assert standalone.status == 0 and "--standalone overrides --master-port" in standalone.stderr


def test_version_and_help_go_to_stdout(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"instep {package.__version__}\n"
    for command in ("", "run", "watch", "explain", "report", "doctor", "build", "demo"):
        assert main([*command.split(), "--help"]) == 0
        assert capsys.readouterr().out.startswith(f"usage: instep {command}")


def test_launcher_does_not_import_torch(tmp_path, guard):
    code = """
import sys
from instep.cli._main import main
print(main(["run", "--no-python", "true"]), "torch" in sys.modules)
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=harness.environment(tmp_path), capture_output=True, check=True)
    assert done.stdout == b"0 False\n"
