"""Many models on one server: finding, naming, loading and evicting them, and their settings."""

import os
import shutil
from urllib.parse import quote

import program
import pytest
import reference
from mock_hub import REPO, MockHub
from served import body, complete, prompt
from serving import Server


@pytest.fixture
def models(tiny, tmp_path):
    for name in ("a", "b", "org/c"):
        shutil.copytree(tiny("llama"), tmp_path / "models" / name)
    return tmp_path / "models"


def serve(models, *flags, device="cpu", **options):
    return Server(models.parent, "--model-dir", models, "--device", device, *flags, **options)


def by_id(server):
    return {model["id"]: model for model in server.status()["models"]}


def loaded(server):
    return {name for name, model in by_id(server).items() if model["state"] == "loaded"}


def change(server, name, **settings):
    return server.request("PUT", f"/admin/api/models/{quote(name, safe='')}/settings", settings)


def ask(server, name):
    return server.post("/v1/completions", body(prompt(5), 2, model=name))


def test_names_are_looked_up_and_new_folders_are_found(tiny, models):
    outside = shutil.copytree(tiny("llama"), models.parent / "outside")
    with serve(models) as server:
        assert set(by_id(server)) == {"a", "b", "c"}
        assert server.worker_pids() == []
        for name in ("../outside", str(outside), "org", "a/", "a\0", "a:fast", ""):
            assert ask(server, name).status == 404, name
        assert ask(server, "org/c").status == 200
        shutil.copytree(tiny("qwen3"), models / "c")
        shutil.copytree(tiny("qwen3"), models / "d")
        assert ask(server, "d").status == 200
        assert by_id(server)["c"]["disk_bytes"] == by_id(server)["a"]["disk_bytes"]
        assert by_id(server)["models/c"]["disk_bytes"] == by_id(server)["d"]["disk_bytes"]
        assert loaded(server) == {"c", "d"}


def test_a_broken_model_says_why_until_it_is_mended(tiny, models):
    os.truncate(models / "a" / "model.safetensors", 5000)
    (models / "b" / "config.json").write_text('{"model_type": "mamba"}')
    with serve(models) as server:
        for name, cause in [("a", "model.safetensors"), ("b", "mamba")]:
            reply = ask(server, name)
            assert reply.status == 500
            assert cause in reply.json["error"]["message"]
            assert cause in by_id(server)[name]["last_error"]
            shutil.copytree(tiny("llama"), models / name, dirs_exist_ok=True)
            assert ask(server, name).status == 200
        assert server.status()["totals"]["worker_restarts"] == 0


def test_eviction_pinning_and_idle_time(tiny, models, device):
    # The caches are larger than what else a worker needs, so that two fit and a third is cramped.
    cache = {"kv_cache_tokens": 1 << 18, "max_concurrent_requests": 2}
    plan = program.result("plan", "serve", model=models / "a", device=device, threads=1, **cache)
    budget = int(2.2 * next(iter(plan["peak_bytes"].values())))
    flags = program.command(max_memory=budget, **cache)[1:]
    with serve(models, *flags, device=device) as server:
        for name in "abac":
            assert ask(server, name).status == 200
        assert loaded(server) == {"a", "c"}
        assert change(server, "a", is_pinned=True, ttl_seconds=0.1).status == 200
        assert server.post("/v1/models/b/load").status == 200
        assert loaded(server) == {"a", "b"}
        assert all(pool["used_bytes"] <= pool["budget_bytes"] for pool in server.status()["memory"].values())
        change(server, "b", ttl_seconds=0.2)
        status = server.wait_for(lambda status: [worker["model"] for worker in status["workers"]] == ["a"])
        assert (status["totals"]["evictions"], status["totals"]["generated_tokens"]) == (2, 8)
    with serve(models, *flags, device=device) as server:
        assert loaded(server) == {"a"}
        assert server.post("/v1/models/a/unload").status == 200
        server.wait_for(lambda status: not status["workers"])


def test_a_model_that_does_not_fit_beside_a_pinned_one_gets_the_figures(models):
    plan = program.result("plan", "serve", model=models / "a", device="cpu", threads=1)
    with serve(models, "--max-memory", plan["peak_bytes"]["cpu"] + (4 << 20)) as server:
        change(server, "a", is_pinned=True)
        assert ask(server, "a").status == 200
        error = ask(server, "b").json["error"]
        assert error["needed_bytes"] > error["available_bytes"]
        assert loaded(server) == {"a"}


def test_settings_are_checked_applied_at_once_and_kept(models):
    def answer(name):
        reply = server.post("/v1/completions", {"model": name, "prompt": "What is", "ignore_eos": True}).json
        return reply["usage"]["completion_tokens"], reply["choices"][0]["text"]

    settings = {"temperature": 0, "max_tokens": 5, "model_alias": "small", "profiles": {"brief": {"max_tokens": 2}}}
    with serve(models) as server:
        change(server, "b", is_default=True)
        assert change(server, "a", **settings, is_default=True).status == 200
        wrong = [{"top_p": 2}, {"colour": 1}, {"model_alias": "b"}, {"profiles": {"x": {"is_pinned": True}}}]
        for changes in [*wrong, {"ttl_seconds": "soon"}, {"chat_template_kwargs": []}, {"model_alias": ""}]:
            assert change(server, "a", **changes).status == 400, changes
        greedy = answer("a")
        assert greedy[0] == 5
        assert answer("small") == answer("") == greedy

        change(server, "a", max_context_window=100)
        assert "is 100 tokens" in server.post("/v1/completions", body(prompt(100))).json["error"]["message"]
        assert len(complete(server, prompt(97)).tokens) == 3
        change(server, "a", max_context_window=None)
        assert len(complete(server, prompt(100)).tokens) == 16
    with serve(models) as server:
        assert by_id(server)["a"]["settings"] == settings | {"is_default": True}
        assert by_id(server)["b"]["settings"] == {}
        assert answer("small") == greedy
        assert answer("small:brief")[0] == 2


def test_adapters_are_added_only_from_the_model_folders(tiny, models):
    def add(folder, name="tuned", **fields):
        return server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields})

    outside = reference.make_adapter(tiny("llama"), models.parent / "outside")
    inside = shutil.copytree(outside, models / "runs" / "first" / "step_3")
    (models / "runs" / "first" / "link").symlink_to(outside)
    with serve(models) as server:
        for folder in (outside, models / ".." / "outside", inside.parent / "link", models.parent / "absent"):
            assert "must lie within" in add(folder, base_model_name="a").json["error"]["message"]
        assert "none of the server's models" in add(inside).json["error"]["message"]
        assert "taken" in add(inside, name="b", base_model_name="a").json["error"]["message"]
        assert add(inside, base_model_name="a").status == 200
        assert complete(server, prompt(5), model="tuned").logprobs != complete(server, prompt(5), model="a").logprobs
        assert len(server.worker_pids()) == 1
        assert change(server, "tuned", is_pinned=True).status == 400


def test_a_download_is_served_and_then_found_in_the_cache(tiny, models):
    def download(name):
        reply = server.post("/admin/api/hf/download", {"repo_id": name})
        if reply.status != 202:
            return reply.status
        return server.wait_for(lambda status: status["downloads"][-1]["state"] != "running")["downloads"][-1]

    hub = MockHub({file.name: file.read_bytes() for file in tiny("llama").iterdir()})
    home = models.parent / "hub"
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_CACHE": home, "HF_HUB_OFFLINE": "", "HF_TOKEN": ""}
    try:
        with serve(models, env=env) as server:
            assert [download(name) for name in (str(tiny("llama")), "../x", "")] == [400] * 3
            assert download("org/absent")["state"] == "failed"
            done = download(REPO)
            assert (done["state"], done["done_bytes"]) == ("done", sum(map(len, hub.files.values())))
            assert ask(server, REPO).status == 200
        with Server(models.parent, "--model", REPO, "--device", "cpu", env=env) as server:
            assert loaded(server) == {REPO}
    finally:
        hub.close()
    with serve(models, "--hf-cache", env=env) as server:
        assert ask(server, REPO).status == 200


def test_truncation_goes_by_the_context_that_memory_holds_and_by_what_is_shown(models):
    def prompt_tokens(items, **fields):
        reply = server.post("/v1/responses", {"model": "a", "input": items, "max_output_tokens": 1} | fields)
        assert reply.status == 200, reply.body
        return reply.json["usage"]["input_tokens"]

    turns = [{"role": ("user", "assistant")[i % 2], "content": "7" * size} for i, size in enumerate([150, 150, 20])]
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "7 " * 200_000}
    with serve(models, "--kv-cache-tokens", 256) as server:
        assert loaded(server) == set()
        assert prompt_tokens(turns, truncation="auto") == prompt_tokens(turns[1:])
        history = [turns[2], call, result, turns[2]]
        assert change(server, "a", max_tool_result_tokens=4).status == 200
        assert prompt_tokens(history, truncation="auto") == prompt_tokens(history)


def test_a_multimodal_checkpoint_is_listed_and_checked_by_its_decoder(tiny, dataset, tmp_path):
    model = tiny("qwen3_5", max_position_embeddings=777)
    with Server(tmp_path, "--model-dir", model) as server:
        assert [entry["context_length"] for entry in server.get("/v1/models").json["data"]] == [777]
    other = tiny("qwen3_5", initializer_range=0.5)
    program.result("train", model=other, dataset=dataset, output=tmp_path / "tuned", max_steps=1, device="cpu")
    error = program.refusal("serve", model=model, lora=tmp_path / "tuned", port=0, base_path=tmp_path)
    assert "another base" in error["message"]
