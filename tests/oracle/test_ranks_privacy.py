"""Ranks open ports only on the networks between them, and get no secret that they do not need."""

import re
import subprocess
import time
from pathlib import Path

import program
import psutil
import pytest
from cluster import ip, write_hostfile
from mock_hub import REPO, MockHub
from serving import Server

KEY = "only-for-clients"
TOKEN = "hf_made_up_for_a_test"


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


@pytest.mark.parametrize("first", ["its address", "localhost"])
def test_several_hosts_listen_only_where_they_meet(network, processes, tiny, tmp_path, monkeypatch, first):
    cluster = network(2)
    monkeypatch.delenv("UCX_NET_DEVICES")
    other = cluster.spaces[-1]
    ip("-n", other, "link", "add", "name", "office", "up", "type", "veth", "peer", "name", "wall")
    ip("-n", other, "link", "set", "wall", "up")
    ip("-n", other, "address", "add", "198.19.0.2/24", "dev", "office")
    hosts = f"{cluster.hosts[0] if first == 'its address' else first},{cluster.hosts[1]}"
    with Server(tmp_path, "--model", tiny("qwen3"), "--hosts", hosts, "--device", "cpu") as server:
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
        own = psutil.Process(server.pid)
        here = {
            socket.laddr.ip
            for process in own.children(recursive=True)
            for socket in process.net_connections()
            if socket.status == psutil.CONN_LISTEN
        }
        there = subprocess.check_output(["ip", "netns", "exec", other, "ss", "-Hltn"], text=True)
        assert here == {cluster.hosts[0]}
        assert {line.split()[3].rpartition(":")[0] for line in there.splitlines()} == {cluster.hosts[1]}


def holds_token(pid):
    """Anywhere in the memory that it can write to."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw-p", maps, re.MULTILINE):
            memory.seek(int(start, 16))
            if TOKEN.encode() in memory.read(int(end, 16) - int(start, 16)):
                return True
    return False


def test_the_hub_token_goes_only_to_ranks_that_download(processes, tiny, tmp_path, monkeypatch):
    model = tiny("qwen3", num_hidden_layers=3)
    hub = MockHub({file.name: file.read_bytes() for file in model.iterdir()})
    hostfile = write_hostfile(tmp_path / "hosts", ["localhost", "localhost", f"localhost model={model}"])
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": "", "HF_TOKEN": TOKEN}
    try:
        with Server(tmp_path, "--model", REPO, "--hostfile", hostfile, "--device", "cpu", env=env) as server:
            assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
            assert [holds_token(processes.rank(rank)) for rank in range(3)] == [True, True, False]
            children = psutil.Process(server.pid).children(recursive=True)
            assert [child.name() for child in children if TOKEN in repr([child.cmdline(), child.environ()])] == []
    finally:
        hub.close()
    assert {request.authorization for request in hub.requests if request.host == "hub"} == {f"Bearer {TOKEN}"}


def test_ranks_that_train_fetch_a_base_with_the_token(processes, tiny, dataset, tmp_path, monkeypatch):
    hub = MockHub({file.name: file.read_bytes() for file in tiny("qwen3").iterdir()})
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "", "HF_TOKEN": TOKEN}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    try:
        program.result(
            "train", model=REPO, dataset=dataset, output=tmp_path / "run", max_steps=1, ranks=2, device="cpu"
        )
    finally:
        hub.close()
    assert sum("/revision/" in request.path for request in hub.requests) == 2
    assert {request.authorization for request in hub.requests if request.host == "hub"} == {f"Bearer {TOKEN}"}
