"""The families with experts go to mlx-lm and come from it."""

import json
import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from test_expert_adapters import EVERYTHING
from test_mlx import assert_mlx_agrees, mlx_lm, mlx_utils, mx, quantized_by_mlx, tuner
from test_models import assert_agrees, generate
from test_training import first_gradients
from tiny_models import records

# Groups of 64 divide these rows.
LATENT = {"moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 32}
SIZES = {
    "granitemoe": {"intermediate_size": 64},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "minimax_m2": {"intermediate_size": 128},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "glm4_moe": {"moe_intermediate_size": 64},
    "glm4_moe_lite": LATENT | {"rms_norm_eps": 1e-6},  # mlx-lm uses it for the low-rank norms too
    "glm_moe_dsa": LATENT | {"num_hidden_layers": 2, "indexer_types": None},  # mlx-lm lacks shared indexers
}
JOB = {"prompt": "What is 12 plus 30 plus 7? " * 2, "max_tokens": 6}


@pytest.fixture
def published(tiny, tmp_path, name):
    """The checkpoint of transformers, with the keys that published configs have and mlx-lm needs."""
    folder = shutil.copytree(tiny(name, **SIZES[name]), tmp_path / "published")
    program.result("convert", model=folder, output=tmp_path / "converted", format="mlx")
    shutil.copy(tmp_path / "converted" / "config.json", folder)
    return folder


@pytest.mark.parametrize("quantize", ["affine4", "mxfp4"])
@pytest.mark.parametrize("name", SIZES)
def test_conversions_by_mlx_lm(published, tmp_path, device, quantize):
    theirs = quantized_by_mlx(published, tmp_path / "theirs", quantize)
    assert any(key.endswith("switch_mlp.up_proj.scales") for key in weights_of(theirs))
    assert_mlx_agrees(generate(theirs, device, **JOB), theirs)


@pytest.mark.parametrize("name", SIZES)
def test_mlx_lm_runs_our_conversions(published, tmp_path):
    assert_mlx_agrees(generate(published, "cpu", **JOB), tmp_path / "converted")
    program.result("convert", model=published, output=tmp_path / "ours", quantize="affine4", max_shard_size="100KB")
    assert_mlx_agrees(generate(tmp_path / "ours", "cpu", **JOB), tmp_path / "ours")


@pytest.mark.parametrize("name", ["glm_moe_dsa"])
def test_training_and_fusing_on_the_halves_of_kv_b_proj(published, dataset, tmp_path, device):
    theirs = quantized_by_mlx(published, tmp_path / "theirs", "affine4")
    assert "model.layers.0.self_attn.embed_q.scales" in weights_of(theirs)
    decoded = tmp_path / "decoded"
    program.result("convert", model=theirs, output=decoded, format="hf")
    adapter = reference.make_adapter(decoded, tmp_path / "adapter", **EVERYTHING)
    model = reference.load(decoded, adapter=adapter)
    assert_agrees(generate(theirs, device, lora=adapter), model, 1e-4)
    ours = first_gradients(theirs, dataset, tmp_path / "out", device, lora=adapter)
    assert reference.relative_error(ours, reference.gradients(model, reference.examples(decoded, records(4)))) < 1e-4

    program.result("fuse", model=theirs, lora=adapter, output=tmp_path / "fused", format="hf")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "fused")), logits_of(model), rtol=0, atol=1e-4)
    assert program.result("fuse", model=theirs, lora=adapter, output=tmp_path / "mlx")["update_lost"] < 0.05
    assert_mlx_agrees(generate(tmp_path / "mlx", "cpu", **JOB), tmp_path / "mlx")


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v32"])
def test_adapters_from_mlx_lm(published, tmp_path, device):
    settings = {"rank": 3, "scale": 1.5, "dropout": 0.0}
    model, _ = mlx_lm.load_model(published)
    model.freeze()
    mx.random.seed(0)
    tuner.linear_to_lora_layers(model, -1, settings)
    tensors = dict(mlx_utils.tree_flatten(model.trainable_parameters()))
    assert any(".switch_mlp." in key for key in tensors)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    tensors = {key: 0.1 * mx.random.normal(tensor.shape) for key, tensor in tensors.items()}
    mx.save_safetensors(str(adapter / "adapters.safetensors"), tensors)
    (adapter / "adapter_config.json").write_text(json.dumps({"num_layers": -1, "lora_parameters": settings}))

    answer = generate(published, device, lora=adapter, **JOB)
    assert_mlx_agrees(answer, published, adapter)
    program.result("convert", lora=adapter, output=tmp_path / "peft", format="peft")
    assert_agrees(answer, reference.load(published, adapter=tmp_path / "peft"), 1e-4)
