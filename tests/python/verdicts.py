"""What the tests of verdicts share."""

import re
import socket
from pathlib import Path

import pytest

both_transports = pytest.mark.parametrize("transport", ["auto", "gloo"])

# Defines `torch`, `dist`, `rank` and `size`, on one line so that a script's lines keep their numbers.
START = (
    "import os, sys, time, threading, torch, torch.distributed as dist; "
    "dist.init_process_group('gloo'); rank, size = dist.get_rank(), dist.get_world_size()"
)


def marked_lines(script):
    """The lines that comments such as `# rank 0 waits here` mark, by rank."""
    lines = enumerate(Path(script).read_text().splitlines(), 1)
    return {
        int(rank): number for number, text in lines for rank in re.findall(r"# rank (\d+) \w+ here", text)
    }


def check_verdict(result, script, kind, culprits, statuses=(1,)):
    assert result.verdict, result.stderr
    assert (result.verdict["kind"], result.verdict["culprits"]) == (kind, culprits), result.stderr
    for rank, line in marked_lines(script).items():
        found = result.verdict["ranks"][rank]
        assert (found["rank"], found["file"], found["line"]) == (rank, str(script), line), result.stderr
    assert result.status in statuses
    last_word = result.stderr[
        result.stderr.rindex("instep: " + result.verdict["summary"][:20]) :
    ].splitlines()
    assert len(last_word) <= 25
    assert last_word[-1].startswith("  Stacks and logs: instep explain "), result.stderr


def check_healthy(result):
    assert (result.status, result.verdict) == (0, None), result.stderr
    assert "instep:" not in re.sub(r"instep: Job \S+ ended at step .*", "", result.stderr)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
