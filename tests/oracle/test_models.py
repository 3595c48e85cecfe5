"""infer and eval agree with transformers and PEFT."""

import json
import shutil

import program
import pytest
import reference
import torch
from safetensors.torch import load_file, save_file
from tiny_models import SHAPES, records

PROMPT = "What is 12 plus 30 plus 7? " * 9  # more than one block of the KV cache


def generate(folder, device, **flags):
    flags = {"prompt": PROMPT, "max_tokens": 24, "temperature": 0, "dtype": "float32", **flags}
    return program.result("infer", model=folder, device=device, ignore_eos=True, **flags)


def assert_agrees(answer, model, tolerance):
    expected = reference.log_probs(model, answer["prompt_ids"], answer["token_ids"])
    assert answer["logprobs"] == pytest.approx(reference.picked(expected, answer["token_ids"]).tolist(), abs=tolerance)
    assert answer["logprobs"] == pytest.approx(expected.max(-1).values.tolist(), abs=tolerance)


def assert_as_close_as_transformers(folder, device, dtype):
    answer = generate(folder, device, dtype=dtype, temperature=1, top_k=0, top_p=1, seed=1, max_tokens=96)
    ids = answer["prompt_ids"], answer["token_ids"]
    exact, theirs = (
        reference.picked(reference.log_probs(reference.load(folder, kind), *ids), ids[1])
        for kind in (torch.float32, getattr(torch, dtype))
    )
    assert (torch.tensor(answer["logprobs"]) - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("name", SHAPES)
def test_greedy_generation(tiny, device, name):
    assert_agrees(generate(tiny(name), device), reference.load(tiny(name)), 1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_eval_loss(tiny, device, dataset, name):
    pairs = reference.examples(tiny(name), records(30))
    ours = program.result("eval", model=tiny(name), dataset=dataset, device=device)
    assert ours["tokens"] == sum(len(answer) for _, answer in pairs)
    assert ours["loss"] == pytest.approx(reference.mean_loss(reference.load(tiny(name)), pairs).item(), abs=1e-4)


def test_a_prompt_of_several_chunks(tiny, device):
    folder = tiny("mistral", max_position_embeddings=8192, sliding_window=700)
    answer = generate(folder, device, prompt=PROMPT * (10 if device == "cpu" else 40))
    assert len(answer["prompt_ids"]) > (1024 if device == "cpu" else 4096)
    assert_agrees(answer, reference.load(folder), 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3", "mistral", "llama-odd"])
def test_half_precision(tiny, device, name, dtype):
    assert_as_close_as_transformers(tiny(name), device, dtype)


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_shards_convert_on_any_number_of_threads(tiny, device, stored, threads):
    folder = tiny("qwen3", dtype=stored, shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_agrees(generate(folder, device, threads=threads, max_tokens=4), reference.load(folder), 1e-4)


def test_old_rope_keys_mean_the_same(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    del config["layer_types"]
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type"), **scaling}}
    (folder / "config.json").write_text(json.dumps(config))
    assert generate(folder, "cpu")["logprobs"] == generate(tiny("qwen2"), "cpu")["logprobs"]


def test_a_stored_head_that_differs_is_kept(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "untied")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_agrees(generate(folder, "cpu"), reference.load(folder), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "r": 3},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 50}},
    ],
)
def test_adapters_from_peft(tiny, device, tmp_path, settings):
    adapter = reference.make_adapter(tiny("qwen3"), tmp_path, **settings)
    answer = generate(tiny("qwen3"), device, lora=adapter)
    assert_agrees(answer, reference.load(tiny("qwen3"), adapter=adapter), 1e-4)


def test_real_model_in_float32(real_model, device):
    answer = generate(real_model, device, prompt="Name three rivers of Europe. 🌊", chat=True)
    assert_agrees(answer, reference.load(real_model), 1e-3)


def test_real_model_in_bfloat16(real_model, device):
    assert_as_close_as_transformers(real_model, device, "bfloat16")
