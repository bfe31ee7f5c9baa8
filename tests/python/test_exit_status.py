"""How a run ends. The harness checks in each test that nothing is left running."""

import signal

import pytest

TWO_RANKS = ["run", "--nproc-per-node", 2]
LINGER = ["sh", "-c", "sleep 600 & echo ready; exec sleep 600"]


def test_run_whose_ranks_all_finish_ends_with_0(instep):
    result = instep(*TWO_RANKS, "--no-python", "true")
    assert (result.status, result.stderr, result.verdict) == (0, "", None)


@pytest.mark.parametrize(
    "failure", ["sys.exit(7)", "raise ValueError", "os.kill(os.getpid(), 9)"], ids=["exit", "raise", "kill"]
)
def test_failed_rank_ends_the_run_with_1_and_stops_the_others(instep, script, failure):
    train = script(f"""
        import os, sys, time
        if os.environ["RANK"] == "1":
            {failure}
        time.sleep(600)
    """)
    result = instep(*TWO_RANKS, train, timeout=30)
    assert result.status == 1
    assert result.verdict["culprits"] == [1]


def test_program_that_the_kernel_cannot_run_fails_without_a_traceback(instep, script):
    program = script("#!/missing/interpreter", "program")
    program.chmod(0o755)
    result = instep("run", "--no-python", program)
    assert result.status == 1
    assert str(program) in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1"])
def test_signal_reaches_every_rank_and_ends_the_run_with_128_plus_n(start_instep, script, name):
    train = script(f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])
        print("ready")
        print("got", signal.sigwait([signal.{name}]).name)
    """)
    number = signal.Signals[name]
    flags = ["--signals-to-handle", "SIGTERM,SIGUSR1"] if name == "SIGUSR1" else []
    run = start_instep(*TWO_RANKS, *flags, train)
    run.wait_for("ready", count=2)
    run.process.send_signal(number)
    result = run.wait()
    assert (result.status, result.verdict) == (128 + number, None)
    assert result.stdout.count(f"got {name}") == 2


def test_rank_that_ignores_the_signal_is_killed_after_the_shutdown_timeout(start_instep):
    deaf = "trap '' TERM; echo ready; exec sleep 600"
    run = start_instep("run", "--shutdown-timeout", 1, "--no-python", "sh", "-c", deaf)
    run.wait_for("ready")
    run.process.terminate()
    result = run.wait(timeout=15)
    assert result.status == 128 + signal.SIGTERM and result.seconds > 1


def test_children_that_a_finished_rank_left_are_ended(instep):
    assert instep("run", "--no-python", "sh", "-c", "setsid sleep 600 &", timeout=30).status == 0


@pytest.mark.parametrize("command", [["run", "--no-python"], ["watch"]], ids=["run", "watch"])
def test_killing_instep_takes_the_ranks_along(start_instep, command):
    run = start_instep(*command, "sh", "-c", "echo ready; exec sleep 600")
    run.wait_for("ready")
    run.process.kill()
    assert run.wait().status == -signal.SIGKILL


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -s KILL $$", 137)])
def test_watch_returns_its_commands_status(instep, ending, status):
    assert instep("watch", "sh", "-c", ending).status == status


def test_watch_passes_a_signal_on(start_instep):
    run = start_instep("watch", *LINGER)
    run.wait_for("ready")
    run.process.terminate()
    assert run.wait(timeout=15).status == 128 + signal.SIGTERM
