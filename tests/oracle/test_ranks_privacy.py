"""Ranks on one machine open no port to the network, and no rank gets the API key."""

import subprocess
import time

import program
import psutil
import pytest
from serving import Server

KEY = "only-for-clients"


def listening(pid):
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    assert any("hydra" in process.name() for process in family)
    return {
        socket.laddr.ip
        for process in family
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    }


def test_training(processes, tiny, dataset, tmp_path):
    flags = {"model": tiny("qwen3"), "dataset": dataset, "output": tmp_path, "max_steps": 10**6, "logging_steps": 1}
    with subprocess.Popen(program.command("train", ranks=2, device="cpu", threads=1, **flags)) as run:
        try:
            deadline = time.monotonic() + 120
            while not any(file.stat().st_size for file in tmp_path.glob("metrics.jsonl")):
                assert run.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert listening(run.pid) == {"127.0.0.1"}
        finally:
            run.terminate()


def test_serving(processes, tiny, tmp_path):
    with Server(tmp_path, "--model", tiny("qwen3"), "--ranks", 2, "--device", "cpu") as server:
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
        assert listening(server.pid) == {"127.0.0.1"}


@pytest.mark.parametrize("flags", [[], ["--api-key", KEY], [f"--api-key={KEY}"]])
def test_the_api_key_stays_with_the_server(processes, tiny, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("FERRULE_API_KEY", KEY)
    with Server(tmp_path, "--model", tiny("qwen3"), "--ranks", 2, "--device", "cpu", *flags) as server:
        body = {"prompt": "a", "max_tokens": 1}
        assert server.post("/v1/completions", body, headers={"x-api-key": "other"}).status == 401
        assert server.post("/v1/completions", body, headers={"x-api-key": KEY}).status == 200
        children = psutil.Process(server.pid).children(recursive=True)
        assert len(children) > 2
        assert [child.name() for child in children if KEY in repr([child.cmdline(), child.environ()])] == []
