import pytest

from tests.engines.harness import Engine


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """Gives an engine by name, started when it is first asked for."""
    started = {}

    def get(name):
        if name not in started:
            started[name] = Engine(name, tmp_path_factory.mktemp(name))
        return started[name]

    yield get
    for engine in started.values():
        engine.close()


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, engines):
    return engines(request.param)
