import pytest

from callbacks.runs import HERE, Runs


@pytest.fixture
def warm_parent(monkeypatch, tmp_path_factory):
    """The variables are the same for all tests, so that they share it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def lightning(tmp_path, start_instep, warm_parent):
    return Runs("lightning", tmp_path, start_instep)


@pytest.fixture
def transformers(tmp_path, start_instep, warm_parent):
    return Runs("transformers", tmp_path, start_instep)


@pytest.fixture(params=["lightning", "transformers"])
def runs(request):
    return request.getfixturevalue(request.param)
