import pytest

from frameworks.cases import command
from harness import Running


@pytest.fixture(scope="session")
def start(tmp_path_factory, guard):
    """`start(folder, launcher, program, *arguments)` returns at once."""
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "INSTEP_STALL_NOTICE": "400",  # on a busy machine, one rank may compile or download for that long
        "OMP_NUM_THREADS": "1",  # the bits of a sum depend on it
        "TORCHINDUCTOR_CACHE_DIR": tmp_path_factory.getbasetemp() / "generated",
    }
    return lambda folder, *words: Running(folder, *command(*words), program=(), env=variables)
