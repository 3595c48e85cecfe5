import contextlib
import functools
import os
from pathlib import Path

import program
import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The reference is transformers' own code, not kernels that it would fetch.
os.environ["USE_HUB_KERNELS"] = "NO"


@functools.cache
def cuda_unavailable():
    reason = program.result("info").get("cuda_unavailable")
    if reason and os.environ.get("FERRULE_REQUIRE_GPU", "0") != "0":
        pytest.fail(reason)
    return reason


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and cuda_unavailable():
        pytest.skip(cuda_unavailable())
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen3") is that family's checkpoint, made once. Tests must not change it."""
    from tiny_models import make_model

    @functools.cache
    def made(name, **options):
        return make_model(name, tmp_path_factory.mktemp(name), **options)

    return made


@pytest.fixture(scope="session")
def real_model():
    """Where the hub is out of reach, FERRULE_REAL_MODEL names a copy, such as cut_real_model.py writes."""
    return Path(os.environ.get("FERRULE_REAL_MODEL") or program.result("download", REAL_MODEL)["path"])


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """The 30 records of tiny_models.records(30)."""
    from tiny_models import records, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", records(30))


@pytest.fixture
def processes(monkeypatch):
    """Marks all that the test starts, and fails if any of it is left running. Skips without MPI."""
    from cluster import Processes, require_mpi

    require_mpi()
    marked = Processes()
    for name, value in marked.env.items():
        monkeypatch.setenv(name, value)
    yield marked
    marked.assert_all_end()


@pytest.fixture
def network(processes, tmp_path, monkeypatch):
    """network(3) is a cluster.Network that the test's commands use."""
    from cluster import Network

    def build(count, delays=None):
        built = stack.enter_context(Network(tmp_path, count, delays))
        for name, value in built.env.items():
            monkeypatch.setenv(name, value)
        return built

    with contextlib.ExitStack() as stack:
        yield build
        processes.assert_all_end()  # while links that were cut still are
