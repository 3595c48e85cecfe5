"""A GPU that shares the RAM has one budget with the CPU. MLX is such a device, and CUDA can be told to act as one."""

import json
import shutil

import program
import pytest
from served import complete, loaded_worker, prompt
from serving import Server

GIB = 1 << 30


@pytest.fixture(params=["mlx", "cuda"])
def sharing(request, monkeypatch):
    if reason := program.result("info").get(f"{request.param}_unavailable"):
        pytest.skip(reason)
    monkeypatch.setenv("FERRULE_CUDA_INTEGRATED", "1")
    return f"{request.param}:0"


@pytest.mark.parametrize("limit", ["3GiB", "cpu=3GiB", "{}=3GiB", "{}=3GiB,cpu=4GiB", "{}=4GiB,cpu=3GiB"])
def test_any_name_limits_the_one_pool(tiny, sharing, limit):
    plan = program.result("plan", "infer", model=tiny("llama"), device=sharing, max_memory=limit.format(sharing))
    assert plan["available_bytes"] == {"cpu": 3 * GIB}


def test_what_does_not_fit_goes_to_disk_and_not_to_the_same_ram(tiny, sharing, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "wide", ignore=shutil.ignore_patterns("*.safetensors"))
    wide = {"hidden_size": 2048, "intermediate_size": 32768, "num_hidden_layers": 16}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | wide))
    plan = program.result("plan", "infer", model=folder, dtype="bfloat16", device=sharing, max_memory="4GiB")
    assert plan["fits"]
    held = {home: sum(p["bytes"] for p in plan["placement"] if p["device"] == home) for home in ("cpu", "disk")}
    assert held["disk"] > 2 * GIB
    assert 0 < held["cpu"] <= plan["parts"]["cpu"]["weights"] < plan["peak_bytes"]["cpu"] <= 4 * GIB


def test_a_server_keeps_to_the_gpu_and_counts_all_in_one_pool(tiny, sharing, tmp_path):
    flags = ["--device", sharing, "--max-memory", f"{sharing}=3GiB", "--hot-cache-max-size", "256MiB"]
    with Server(tmp_path, "--model", tiny("llama"), *flags) as server:
        # The second worker is told its device by the server.
        for _ in range(2):
            complete(server, prompt(5), 2)
            worker, memory = loaded_worker(server), server.status()["memory"]
            assert worker["device"] == sharing
            assert memory.keys() == {"cpu"}
            assert 256 << 20 < worker["bytes"] < memory["cpu"]["used_bytes"] <= memory["cpu"]["budget_bytes"] == 3 * GIB
            assert server.post(f"/v1/models/{tiny('llama').name}/unload").status == 200


def test_nodes_can_share_their_ram(tiny):
    job = {"model": tiny("llama"), "device": "cpu", "nodes": "24GiB:mac,16GiB:shared"}
    ranks = program.result("plan", "infer", **job)["ranks"]
    assert [rank["available_bytes"] for rank in ranks] == [{"cpu": 16 * GIB}, {"cpu": 14 * GIB}]
    assert "on the GPU with the CPU" in program.run("plan", "infer", **job).stdout
    assert "SIZE:mac" in program.refusal("plan", "infer", **job | {"nodes": "24GiB:pc,1GiB"})["message"]
