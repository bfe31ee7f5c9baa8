"""Where the ranks' output goes."""

import contextlib
import os
import pty
import socket
from collections import Counter
from pathlib import Path

import pytest

TWO_RANKS = ["run", "--nproc-per-node", 2]
SPEAK = ["--no-python", "sh", "-c", "echo out $RANK; echo err $RANK >&2"]


def lines(text: str) -> list[str]:
    return sorted(text.splitlines())


def log_files(root: Path) -> dict[str, str]:
    (attempt,) = root.glob("*/attempt_0")
    return {str(file.relative_to(attempt)): file.read_text() for file in attempt.rglob("*.log")}


def test_output_reaches_the_console_unchanged(instep):
    result = instep(*TWO_RANKS, *SPEAK)
    assert (lines(result.stdout), lines(result.stderr)) == (["out 0", "out 1"], ["err 0", "err 1"])


def test_lines_of_different_ranks_never_mix(instep, script):
    chatter = script("""
        import os
        letter = b"abcd"[int(os.environ["RANK"]):][:1]
        for _ in range(100):
            for _ in range(10):
                os.write(1, letter * 1000)
                os.sched_yield()
            os.write(1, b"\\n")
    """)
    result = instep("run", "--nproc-per-node", 4, chatter)
    seen = Counter(("".join(sorted(set(line))), len(line)) for line in result.stdout.splitlines())
    assert seen == {(letter, 10_000): 100 for letter in "abcd"}


def test_last_lines_without_a_newline_are_kept_apart(instep):
    result = instep(*TWO_RANKS, "--no-python", "sh", "-c", "printf last$RANK")
    assert lines(result.stdout) == ["last0", "last1"]


def test_redirects_take_streams_off_the_console(instep, tmp_path):
    result = instep(*TWO_RANKS, "--log-dir", "logs", "--rdzv-id", "trial", "-r", "0:1,1:3", *SPEAK)
    assert (result.stdout, result.stderr) == ("", "err 0\n")
    assert log_files(tmp_path / "logs") == {
        "0/stdout.log": "out 0\n",
        "1/stdout.log": "out 1\n",
        "1/stderr.log": "err 1\n",
    }
    assert os.listdir(tmp_path / "logs") == [f"trial_{result.run_dir.name}"]


def test_tee_prefixes_the_console_and_not_the_file(instep):
    result = instep(*TWO_RANKS, "-t1", "--role", "actor", *SPEAK)
    assert lines(result.stdout) == ["[actor0]:out 0", "[actor1]:out 1"]
    assert lines(result.stderr) == ["err 0", "err 1"]
    assert log_files(result.run_dir / "logs") == {"0/stdout.log": "out 0\n", "1/stdout.log": "out 1\n"}


def test_prefix_template_has_torchruns_macros(instep):
    template = "${hostname} ${role_name} ${rank} ${local_rank} ${other}|"
    result = instep(*TWO_RANKS, "--tee", "1:1", "--log-line-prefix-template", template, *SPEAK)
    assert set(lines(result.stdout)) == {"out 0", f"{socket.gethostname()} default 1 1 ${{other}}|out 1"}


def test_ranks_filter_hides_ranks_from_the_console_only(instep):
    result = instep(*TWO_RANKS, "--local-ranks-filter", 1, "--tee", 1, *SPEAK)
    assert (result.stdout, result.stderr) == ("[default1]:out 1\n", "err 1\n")
    assert log_files(result.run_dir / "logs")["0/stdout.log"] == "out 0\n"


def test_duplicate_filters_collect_matching_lines_of_all_ranks(instep):
    filters = ["--duplicate-stdout-filters", "loss,a,,b", "--duplicate_stderr_filters", "r 1"]
    speak = "echo loss $RANK; echo a; echo a,b; echo err $RANK >&2"
    result = instep(*TWO_RANKS, "--tee", 3, *filters, "--no-python", "sh", "-c", speak)
    files = log_files(result.run_dir / "logs")
    wanted = ["[default0]:a,b", "[default0]:loss 0", "[default1]:a,b", "[default1]:loss 1"]
    assert lines(files["filtered_stdout.log"]) == wanted
    assert files["filtered_stderr.log"] == "[default1]:err 1\n"


def test_filter_without_tee_says_that_it_does_nothing(instep):
    result = instep("run", "--duplicate-stdout-filters", "loss", *SPEAK)
    assert "--duplicate-stdout-filters applies only to streams that --tee selects" in result.stderr


def test_null_log_dir_keeps_output_on_the_console(instep):
    result = instep("run", "--log-dir", os.devnull, "--redirects", 3, *SPEAK)
    assert (result.status, result.stdout) == (0, "out 0\n")


def test_unusable_log_dir_is_named_before_the_ranks_start(instep, script):
    result = instep("run", "--log-dir", script("", "a-file"), *SPEAK)
    assert (result.status, result.stdout) == (1, "")
    assert "cannot keep logs in" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", [["run", "--no-python"], ["watch"]], ids=["run", "watch"])
def test_rank_sees_a_terminal_where_instep_has_one(start_instep, command):
    screen, terminal = pty.openpty()
    probe = "test -t 1 && echo stdout is one; test -t 2 || echo stderr is none"
    run = start_instep(*command, "sh", "-c", probe, stdout=terminal)
    os.close(terminal)
    assert run.wait().status == 0
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # EIO is its end
        while chunk := reader.read(4096):
            shown += chunk
    assert shown == b"stdout is one\r\nstderr is none\r\n"


def test_unfinished_line_is_shown_while_the_rank_runs(start_instep):
    start_instep("run", "--no-python", "sh", "-c", r"printf '\r 10%%'; exec sleep 60").wait_for(
        "10%", timeout=20
    )


def test_output_for_a_closed_stream_lands_in_none_of_insteps_files(instep):
    result = instep(
        "run", "--no-python", "printf", r"%s-%s\n", "stray", "line", preexec_fn=lambda: os.closerange(0, 2)
    )
    assert result.status == 0 and result.run_dir
    assert not any("stray-line" in file.read_text() for file in result.run_dir.glob("*.json*"))
