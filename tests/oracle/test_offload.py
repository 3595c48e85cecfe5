"""A model larger than its budget gives the output of a resident one, within that budget."""

import json
import shutil

import program
import pytest
import reference
import torch
from mock_hub import REPO, MockHub
from safetensors.torch import load_file
from tiny_models import make_model, records, write_jsonl

MIB = 2**20
WIDE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128, "vocab_size": 40000, "initializer_range": 0.02}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """219 MiB in bfloat16."""
    return make_model("qwen3", tmp_path_factory.mktemp("large"), torch.bfloat16, num_hidden_layers=24, **WIDE)


def budget_for(words, job, device):
    """A third of the weights, program and all, unless the program alone (with CUDA or oneDNN) is that large."""
    parts = program.result("plan", *words, **job)["parts"]["cpu" if device == "cpu" else "cuda:0"]
    rest = sum(parts.values()) - parts["weights"]
    return max(parts["weights"] // 3, rest + parts["weights"] // (10 if device == "cpu" else 3))


def test_a_bfloat16_checkpoint_loads_as_float32_with_a_device_map(tiny, device):
    folder = tiny("qwen3", dtype=torch.bfloat16)
    flags = {"dtype": "float32", "device_map": "auto", "device": device, "max_tokens": 5, "ignore_eos": True}
    answer = program.result("infer", model=folder, prompt="What is 1 plus 2?", **flags)
    theirs = reference.log_probs(reference.load(folder), answer["prompt_ids"], answer["token_ids"])
    assert answer["logprobs"] == pytest.approx(reference.picked(theirs, answer["token_ids"]).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "flags", [{"dtype": "float32"}, {}, {"quantize": "affine8"}], ids=["cast", "stored", "quantized"]
)
def test_offloaded_generation(large, device, tmp_path, flags):
    job = {
        "model": large,
        "device": device,
        "prompt": "What is 12 plus 30?",
        "max_tokens": 4,
        "temperature": 0,
        **flags,
    }
    resident = program.result("infer", **job)
    budget = budget_for(["infer"], job, device)
    job |= {"max_memory": budget, "offload_folder": tmp_path}

    done = program.run("infer", **job, json=True)
    assert ("Offloaded to disk" if device == "cpu" else "Offloaded to cpu") in done.stderr
    offloaded = json.loads(done.stdout)
    assert offloaded["token_ids"] == resident["token_ids"]
    rounding = 0 if device == "cpu" else 1e-4 if "dtype" in flags else 0.05
    assert offloaded["logprobs"] == pytest.approx(resident["logprobs"], abs=rounding, rel=0)
    assert program.peak_seen_from_outside(program.command("infer", **job), device) <= budget
    assert not list(tmp_path.iterdir())

    error = program.refusal("infer", **job, offload="off", status=3)
    assert error["needed_bytes"] > error["available_bytes"] == budget
    assert "--offload auto" in error["message"]


def test_offloaded_recurrent_layers(device, tmp_path):
    folder = make_model("qwen3_5", tmp_path / "model", torch.bfloat16, num_hidden_layers=12, **WIDE)
    job = {"model": folder, "device": device, "prompt": "What is 12 plus 30?", "dtype": "float32"}
    job |= {"max_tokens": 4, "temperature": 0}
    resident = program.result("infer", **job)
    done = program.run("infer", **job, max_memory=budget_for(["infer"], job, device), json=True)
    assert "Offloaded to" in done.stderr
    assert json.loads(done.stdout)["logprobs"] == pytest.approx(resident["logprobs"], abs=1e-4)


def test_offloaded_training(large, device, tmp_path):
    dataset = write_jsonl(tmp_path / "data.jsonl", records(2))
    job = {"model": large, "device": device, "dataset": dataset, "dtype": "float32", "lora_r": 2, "logging_steps": 1}
    program.result("train", **job, output=tmp_path / "resident")
    done = program.run("train", **job, output=tmp_path / "offloaded", max_memory=budget_for(["train"], job, device))
    assert done.returncode == 0
    assert "Offloaded to" in done.stderr
    runs = tmp_path / "offloaded", tmp_path / "resident"
    assert program.metrics(runs[0]) == pytest.approx(program.metrics(runs[1]), abs=1e-4)
    assert (
        reference.relative_error(*(load_file(run / "checkpoints/step_2/optimizer.safetensors") for run in runs)) < 1e-4
    )


def test_a_gpu_spills_to_ram_and_then_to_disk(large, device):
    if device == "cpu":
        pytest.skip("the CPU has only the disk below it")
    job = {"model": large, "device": device, "prompt": "1 plus", "max_tokens": 4, "temperature": 0, "dtype": "float32"}
    gpu = budget_for(["infer"], job, device)
    parts = program.result("plan", "infer", **job, max_memory=gpu)["parts"]["cpu"]
    limits = f"cuda:0={gpu},cpu={sum(parts.values()) - parts['weights'] // 2}"
    placement = program.result("plan", "infer", **job, max_memory=limits)["placement"]
    assert {entry["device"] for entry in placement} == {"cuda:0", "cpu", "disk"}
    spread, resident = (program.result("infer", **job, max_memory=limit)["logprobs"] for limit in (limits, None))
    assert spread == pytest.approx(resident, abs=1e-4)


def test_plan_shows_each_part_and_the_longest_context(large, tmp_path):
    folder = shutil.copytree(large, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    job = {"model": folder, "device": "cpu", "prompt": "1", "max_tokens": 1, "offload": "off"}
    job["max_memory"] = program.result("plan", "infer", **job)["peak_bytes"]["cpu"] + 32 * MIB
    plan = program.result("plan", "infer", **job)
    assert [(entry["part"], entry["device"]) for entry in plan["placement"]] == [
        ("embedding and head", "cpu"),
        ("layers 0 to 23", "cpu"),
    ]
    assert sum(entry["bytes"] for entry in plan["placement"]) == pytest.approx(219 * MIB, rel=0.01)

    def fits(context):
        return program.result("plan", "infer", **job | {"prompt": None}, max_context=context)["fits"]

    # Two blocks of the cache either way, since a process's own size varies a little.
    assert fits(plan["max_context"] - 128)
    assert not fits(plan["max_context"] + 128)


@pytest.mark.parametrize(
    "flags", [{}, {"dtype": "float32"}, {"quantize": "affine4"}], ids=["stored", "cast", "quantized"]
)
def test_loading_peaks_near_the_final_size(large, flags):
    job = {"model": large, "device": "cpu", "prompt": "1", "max_tokens": 1, "threads": 16, **flags}
    weights = program.result("plan", "infer", **job)["parts"]["cpu"]["weights"]
    assert program.peak_seen_from_outside(program.command("infer", **job), "cpu") <= weights + 64 * MIB


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_a_hub_id_is_planned_from_its_headers(tiny, tmp_path, monkeypatch, shard_size):
    folder = tiny("qwen3", dtype=torch.float16, shard_size=shard_size)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files["config.json"] = files["config.json"].replace(b"float16", b"float32")  # only the headers tell the truth
    hub = MockHub(files)
    for name in files:
        hub.faults[name] = ["stall"] * 2 * name.endswith(".safetensors")  # the second half never comes
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    try:
        remote, local = (program.result("plan", "infer", model=m, prompt="1", device="cpu") for m in (REPO, folder))
    finally:
        hub.close()
    assert remote["placement"] == local["placement"]
    assert not list(tmp_path.rglob("*.safetensors"))
