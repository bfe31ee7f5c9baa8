"""Fixtures that start several hosts for one job."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from cluster.hosts import Hosts


@pytest.fixture
def hosts(tmp_path: Path, guard: None) -> Iterator[Hosts]:
    """Hosts on loopback."""
    with Hosts(tmp_path) as rig:
        yield rig
