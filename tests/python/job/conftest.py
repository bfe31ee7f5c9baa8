import functools

import pytest

from .worlds import BACKENDS, Worlds


@pytest.fixture(scope="package")
def worlds_on(tmp_path_factory, guard):
    started = []

    @functools.cache
    def start(backend):
        started.append(Worlds(tmp_path_factory.mktemp(backend), backend))
        return started[-1]

    yield start
    for worlds in started:
        worlds.close()


@pytest.fixture
def ranks(worlds_on):
    """`ranks(size, body)` runs `body(rank)` in a world on our transport."""
    return worlds_on("shared_memory")


@pytest.fixture(params=BACKENDS)
def ranks_on_each_backend(request, worlds_on, nccl_like):
    return worlds_on(request.param)
