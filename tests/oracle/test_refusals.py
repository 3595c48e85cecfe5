"""A job runs, or is refused with the reason and the figures."""

import shutil

import program
import pytest
import reference
import torch
from conversions import edit_config
from safetensors.torch import load_file, save_file
from tiny_models import make_tokenizer, records, write_jsonl

MIB = 2**20
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def refused_training(model, dataset, **flags):
    output = model.parent / "out"
    message = program.refusal("train", model=model, dataset=dataset, output=output, device="cpu", **flags)["message"]
    assert not output.exists()
    return message


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.pop(UP),
        lambda tensors: tensors.update({UP: tensors[UP][1:].clone()}),
        lambda tensors: tensors.update({UP: tensors[UP].to(torch.int32)}),
    ],
    ids=["missing", "misshapen", "integer"],
)
def test_a_bad_tensor_is_named(model, dataset, edit):
    edit_tensors(model / "model.safetensors", edit)
    assert UP in refused_training(model, dataset)


def test_a_cut_model_names_a_tensor(model, dataset):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert "model.norm.weight" in refused_training(model, dataset)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "falcon"}, "falcon"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_traditional": True}, "rope_traditional"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "remote code"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"vocab_size": 500}, "model.embed_tokens.weight"),
    ],
)
def test_a_bad_config_is_named(model, dataset, changes, named):
    edit_config(model, **changes)
    assert named in refused_training(model, dataset)


def test_an_id_past_the_vocabulary_is_named(tiny, tmp_path):
    model = shutil.copytree(tiny("llama", vocab_size=260), tmp_path / "model")
    (stray,) = make_tokenizer().encode(" plus")
    dataset = write_jsonl(tmp_path / "data.jsonl", [{"text": "1"}, {"text": "1 plus"}])
    message = refused_training(model, dataset)
    assert str(stray) in message
    assert "line 2" in message
    assert str(stray) in program.refusal("infer", model=model, prompt="1 plus", device="cpu")["message"]


def test_a_bad_line_is_named(model, dataset, tmp_path):
    broken = tmp_path / "broken.jsonl"
    broken.write_text(dataset.read_text() + '{"instruction": "cut\n')
    assert "line 31" in refused_training(model, broken)
    assert "line 31" in refused_training(model, dataset, eval_dataset=broken)


def test_an_adapter_of_another_model_is_named(model, tiny, dataset, tmp_path):
    assert "lora_" in refused_training(model, dataset, lora=reference.make_adapter(tiny("qwen3"), tmp_path / "wider"))
    adapter = reference.make_adapter(model, tmp_path / "incomplete")
    lost = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.pop(lost))
    assert lost in refused_training(model, dataset, lora=adapter)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_steps_that_are_not_finite_are_skipped(model, tmp_path, device, dtype):
    (poisoned,) = make_tokenizer().encode("~")
    edit_tensors(model / "model.safetensors", lambda t: t["model.embed_tokens.weight"][poisoned].fill_(torch.nan))
    good, bad = records(4), [{"instruction": "~", "output": "~"}]

    def job(name, rows):
        dataset = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        flags = {"no_shuffle": True, "lr_schedule": "constant", "logging_steps": 1, "device": device, "dtype": dtype}
        return {"model": model, "dataset": dataset, "output": tmp_path / name, **flags}

    program.result("train", **job("clean", good))
    assert program.result("train", **job("mixed", good[:2] + bad * 4 + good[2:]))["skipped_steps"] == 4
    losses = [loss for loss in program.metrics(tmp_path / "mixed") if loss is not None]
    assert losses == pytest.approx(program.metrics(tmp_path / "clean"), abs=0 if device == "cpu" else 1e-3)

    assert "5 steps in a row" in program.refusal("train", **job("lost", good + bad * 9), status=1)["message"]
    assert "not finite" in program.refusal("infer", model=model, prompt="~", device=device, status=1)["message"]


@pytest.mark.parametrize("words", ["train", "train --fine-tune-type full", "eval", "infer"])
def test_memory_agrees_with_the_plan(model, dataset, tmp_path, device, words):
    edit_config(model, hidden_size=512, intermediate_size=2048, head_dim=128, vocab_size=32000, dtype="bfloat16")
    words = words.split()
    job = {"model": model, "random_weights": True, "device": device, "offload": "off"}
    job |= {"prompt": "1 plus " * 300, "max_tokens": 8} if words == ["infer"] else {"dataset": dataset}
    if words[0] == "train":
        job |= {"batch_size": 30, "max_steps": 2, "output": tmp_path / "out", "overwrite": True}
    pool = "cpu" if device == "cpu" else "cuda:0"

    planned = program.result("plan", *words, **job)["peak_bytes"][pool]
    assert 0.9 * planned - 256 * MIB < program.peak_seen_from_outside(program.command(*words, **job), device) <= planned

    error = program.refusal(*words, **job, max_memory="20MiB", status=3)
    assert error["available_bytes"] == 20 * MIB < error["needed_bytes"] < planned
    assert "--max-memory" in error["message"]
    assert not program.result("plan", *words, **job, max_memory="20MiB")["fits"]
    # What a refusal asks for is enough; a little is added, since a process's own size varies.
    tight = error["needed_bytes"] + 4 * MIB
    assert program.peak_seen_from_outside(program.command(*words, **job, max_memory=tight), device) <= tight


@pytest.mark.parametrize("offload", ["auto", "off"])
def test_a_model_beyond_any_machine_is_refused_at_once(model, offload):
    edit_config(model, hidden_size=2**19, intermediate_size=2**22, num_hidden_layers=100)
    error = program.refusal("infer", model=model, random_weights=True, prompt="1", offload=offload, status=3)
    assert error["needed_bytes"] > error["available_bytes"]
