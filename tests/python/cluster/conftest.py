"""Fixtures that start several hosts for one job."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from cluster.hosts import Hosts
from cluster.namespaces import Network


@pytest.fixture
def hosts(tmp_path: Path, guard: None) -> Iterator[Hosts]:
    """Hosts on loopback."""
    with Hosts(tmp_path) as rig:
        yield rig


@pytest.fixture
def network(tmp_path: Path, guard: None) -> Iterator[Network]:
    """Hosts in network namespaces. Skips the test without the privilege to make them."""
    with Network(tmp_path) as rig:
        yield rig
