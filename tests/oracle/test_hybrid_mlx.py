"""The families with recurrent layers go to mlx-lm and come from it, with its own names, norms and convolutions."""

import json
import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from family_checks import SHORT_JOB, as_published, loss_of
from test_hybrid_models import FAMILIES
from test_mlx import assert_mlx_agrees, mlx_lm, mlx_logits, mlx_utils, mx, quantized_by_mlx, tuner
from test_models import generate
from test_training import train
from transformers import AutoModelForImageTextToText


@pytest.fixture
def published(tiny, tmp_path, name):
    """The checkpoint of transformers, with the keys that published configs have and mlx-lm needs."""
    folder = shutil.copytree(tiny(name), tmp_path / "published")
    if name == "qwen3_5_moe":  # transformers saves a tensor for each expert, but the makers publish them fused
        AutoModelForImageTextToText.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    return as_published(folder, tmp_path / "converted")


@pytest.mark.parametrize("name", FAMILIES)
def test_conversions_by_mlx_lm(published, tmp_path, device):
    theirs = quantized_by_mlx(
        published,
        tmp_path / "theirs",
        "affine4",
        {"language_model.model.layers.1.self_attn.o_proj": {"bits": 8, "group_size": 32}},
    )
    assert any(key.endswith("out_proj.scales") for key in weights_of(theirs))
    assert_mlx_agrees(generate(theirs, device, **SHORT_JOB), theirs)

    program.result("convert", model=theirs, output=tmp_path / "back", format="hf")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "back")), mlx_logits(theirs), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_mlx_lm_runs_our_conversions(published, tmp_path):
    assert_mlx_agrees(generate(published, "cpu", **SHORT_JOB), tmp_path / "converted")
    program.result("convert", model=tmp_path / "converted", output=tmp_path / "ours", quantize="affine4")
    assert_mlx_agrees(generate(tmp_path / "ours", "cpu", **SHORT_JOB), tmp_path / "ours")


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_mlx_lm_loads_an_adapter_that_we_trained_on_its_files(published, dataset, tmp_path, device):
    theirs = quantized_by_mlx(published, tmp_path / "theirs", "affine8")
    train(theirs, dataset, tmp_path / "adapter", device, max_steps=3, learning_rate=1e-2)
    program.result("convert", lora=tmp_path / "adapter", output=tmp_path / "for-mlx", format="mlx-adapter")
    assert_mlx_agrees(generate(theirs, device, lora=tmp_path / "adapter", **SHORT_JOB), theirs, tmp_path / "for-mlx")
    # The same base in transformers' form is recognised.
    assert loss_of(published, dataset, lora=tmp_path / "adapter") < loss_of(published, dataset)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granitemoe"])
def test_adapters_from_mlx_lm(published, tmp_path):
    settings = {"rank": 3, "scale": 1.5, "dropout": 0.0}
    model, _ = mlx_lm.load_model(published)
    model.freeze()
    mx.random.seed(0)
    tuner.linear_to_lora_layers(model, -1, settings)
    tensors = {
        key: 0.1 * mx.random.normal(tensor.shape)
        for key, tensor in mlx_utils.tree_flatten(model.trainable_parameters())
    }
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), tensors)
    config = {"model": str(published), "num_layers": -1, "lora_parameters": settings}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    assert_mlx_agrees(generate(published, "cpu", lora=adapter, **SHORT_JOB), published, adapter)
    program.result("convert", lora=adapter, output=tmp_path / "peft", format="peft")
    through_peft = logits_of(reference.load(published, adapter=tmp_path / "peft"))
    torch.testing.assert_close(through_peft, mlx_logits(published, adapter), rtol=0, atol=1e-3)
