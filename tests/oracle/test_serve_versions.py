"""A loaded model is one version, whatever happens to its files."""

import json
import os
import shutil
import signal

import program
import pytest
import reference
import torch
from cluster import wait_until
from safetensors.torch import load_file, save
from served import LONG, Answer, body, complete, endless, kill_worker, loaded_worker, prompt
from serving import Server

CHAT = {"messages": [{"role": "user", "content": "What is 1 plus 2?"}], "max_tokens": 4, "temperature": 0}


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama", **LONG), tmp_path / "models/m")


@pytest.fixture
def adapter(model, tmp_path):
    """With a tokenizer beside it, as training leaves one."""
    folder = reference.make_adapter(model, tmp_path / "models/tuned")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(model / name, folder)
    return folder


def serve(model, *flags):
    return Server(model.parent.parent, "--model-dir", model.parent, "--device", "cpu", *flags)


def other_weights(file):
    return save({name: torch.flip(tensor, [0]) for name, tensor in load_file(file).items()}, {"format": "pt"})


def replace(file, content):
    file.with_name("new").write_bytes(content)
    file.with_name("new").rename(file)


def lengthen_template(folder):
    template = folder / "chat_template.jinja"
    template.write_text("A new start. " + template.read_text())


def chat(server, name="m", **fields):
    reply = server.post("/v1/chat/completions", CHAT | {"model": name, "logprobs": True} | fields)
    assert reply.status == 200, reply.body
    scores = [entry["logprob"] for entry in reply.json["choices"][0]["logprobs"]["content"]]
    return [reply.json["usage"]["prompt_tokens"], reply.json["choices"][0]["message"]["content"], *scores]


def same(answer):
    return pytest.approx(answer, abs=1e-4)


def unload(server):
    assert server.post("/v1/models/m/unload").json["status"] == "unloaded"


def error_of(stream):
    *_, last, _ = stream
    return last.json["error"]["message"]


def test_all_files_change_at_the_next_load_and_none_before(model):
    with serve(model) as server:
        before = chat(server)
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        tokenizer["model"]["merges"] = []
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        (model / "model.safetensors").write_bytes(other_weights(model / "model.safetensors"))
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 200_000}))
        lengthen_template(model)
        assert server.post("/v1/completions", body([5], model="absent")).status == 404  # which scans the folders
        assert chat(server) == same(before)
        unload(server)
        after = chat(server)
    with serve(model) as server:
        assert chat(server) == same(after) != before


@pytest.mark.parametrize("given", [False, True])
def test_a_template_alone_outlasts_a_death_but_not_an_unload(model, tmp_path, given):
    folder = tmp_path if given else model
    if given:
        shutil.copy(model / "chat_template.jinja", folder)
    with serve(model, *(["--chat-template", folder / "chat_template.jinja"] if given else [])) as server:
        before = chat(server)
        lengthen_template(folder)
        kill_worker(server)
        assert chat(server) == same(before)
        unload(server)
        assert chat(server)[0] > before[0]


def test_an_answer_never_goes_on_with_other_weights(model):
    with serve(model) as server:
        before = chat(server)
        with endless(server, prompt(9)) as stream:
            Answer().read(stream, 3)
            replace(model / "model.safetensors", other_weights(model / "model.safetensors"))
            kill_worker(server)
            assert f"{model / 'model.safetensors'} has changed" in error_of(stream)
        assert chat(server) != same(before)


def test_a_model_and_its_adapter_outlast_their_folders_until_unloaded(model, adapter):
    with Server(model.parent.parent, "--model", model, "--lora", f"tuned={adapter}", "--device", "cpu") as server:
        expected = chat(server), chat(server, "tuned", guided_choice=["a", "b"])
    with Server(model.parent.parent, "--model", model, "--lora", f"tuned={adapter}", "--device", "cpu") as server:
        shutil.rmtree(model.parent)
        assert server.post("/v1/completions", body([5], model="absent")).status == 404
        assert chat(server) == same(expected[0])
        assert chat(server, "tuned", guided_choice=["a", "b"]) == same(expected[1])
        unload(server)
        reply = server.post("/v1/completions", body([5]))
        assert (reply.status, "config.json" in reply.json["error"]["message"]) == (500, True)


def offloading(tiny, folder):
    model = shutil.copytree(tiny("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=16), folder)
    flags = {"device": "cpu", "max_context": 64, "kv_cache_tokens": 64, "offload_folder": folder.parent / "offload"}
    peak = program.result("plan", "serve", model=model, threads=1, **flags)["peak_bytes"]["cpu"]
    return model, flags | {"max_memory": peak - (56 << 20), "no_cache": True}


@pytest.mark.parametrize("copied", [True, False])
def test_offloaded_weights_that_are_overwritten(tiny, tmp_path, copied):
    model, flags = offloading(tiny, tmp_path / "m")
    if not copied:
        flags["offload_folder"].touch()  # so that it is no place for a copy
    weights = model / "model.safetensors"
    with Server(tmp_path, "--model", model, *program.command(**flags)[1:]) as server:
        assert "Offloaded to disk" in server.log()
        before = complete(server, prompt(9), 4)
        times = weights.stat()
        weights.write_bytes(other_weights(weights))
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
        if copied:
            complete(server, prompt(9), 4).assert_same(before)
            return
        reply = server.post("/v1/completions", body(prompt(9), 4))
        after = complete(server, prompt(9), 4)
        assert after.logprobs != pytest.approx(before.logprobs, abs=1e-4)
        if reply.status == 200:  # the worker saw it first
            assert reply.json["choices"][0]["logprobs"]["token_logprobs"] == same(after.logprobs)
        else:
            assert f"{weights} has changed" in reply.json["error"]["message"]
        # A file that is only replaced stays whole for those that have it open.
        replace(weights, other_weights(weights))
        complete(server, prompt(9), 4).assert_same(after)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}], ids=["shared worker", "own worker"])
def test_an_adapter_goes_on_while_it_is_trained_again(model, adapter, settings):
    reference.make_adapter(model, adapter, **settings)
    weights = adapter / "adapter_model.safetensors"
    files = {file: file.read_bytes() for file in adapter.iterdir()} | {weights: other_weights(weights)}
    with serve(model) as server:
        before = chat(server, "tuned")
        with endless(server, prompt(9), model="tuned") as stream:
            expected = complete(server, prompt(9), 50, model="tuned")
            os.truncate(weights, 100)
            assert chat(server, "tuned") == same(before)
            for file in files:
                file.unlink()
            kill_worker(server)
            loaded_worker(server, restarts=1)
            server.wait_for(lambda status: status["workers"][0]["generated_tokens"] > 0)
            Answer().read(stream, 50).assert_same(expected)
            assert chat(server, "tuned") == same(before)
            assert server.status()["totals"]["failed"] == 0
        for file, content in files.items():
            file.write_bytes(content)
        assert chat(server, "tuned") != same(before)
        assert server.log().count("goes on with its last finished version") == 1
        wait_until(lambda: len(list((server.folder / "base").rglob("adapter_model.safetensors"))) == 1)


def test_copies_are_private_and_go_with_their_server(model, adapter):
    copies = model.parent.parent / "base/.in-use"
    with serve(model) as killed:
        chat(killed, "tuned")
        [own] = [entry for entry in copies.iterdir() if entry.is_dir()]
        assert own.stat().st_mode & 0o777 == 0o700
        with serve(model):
            assert own.exists()
        killed.stop(signal.SIGKILL)
    with serve(model) as server:
        assert not own.exists()
        chat(server, "tuned")
    assert list(copies.iterdir()) == []
