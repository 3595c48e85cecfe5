"""Which adapter answers, and which base it finds."""

import json
import shutil

import program
import pytest
from serving import Server


@pytest.fixture(scope="module")
def adapter(tiny, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "tuned"
    program.result("train", model=tiny("qwen3"), dataset=dataset, output=folder, max_steps=2, device="cpu")
    return folder


@pytest.mark.parametrize("name", ["", "tuned="])
def test_a_lone_adapter_without_a_name_answers_by_default(tiny, adapter, tmp_path, name):
    with Server(tmp_path, "--model", tiny("qwen3"), "--lora", f"{name}{adapter}", "--device", "cpu") as server:
        reply = server.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).json
    assert reply["model"] == (tiny("qwen3").name if name else "tuned")


def test_an_adapter_of_unsloths_copy_finds_its_base(tiny, adapter, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path / "models/Small")
    config = shutil.copytree(adapter, tmp_path / "models/tuned") / "adapter_config.json"
    named = {"base_model_name_or_path": "unsloth/small-unsloth-bnb-4bit"}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    with Server(tmp_path, "--model-dir", tmp_path / "models") as server:
        assert {model["id"]: model["base"] for model in server.status()["models"]}["tuned"] == "Small"
