import gc
import multiprocessing

import pytest

import harness
from instep.loader import _processes


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield

    def all_gone():
        _processes._sweep()
        return not workers() and not _processes._leaving

    if not all_gone():
        gc.collect()  # an exception holds its iterator
        harness.eventually(all_gone, 10)


def workers():
    return [it for it in multiprocessing.active_children() if it.name.startswith("instep-loader")]
