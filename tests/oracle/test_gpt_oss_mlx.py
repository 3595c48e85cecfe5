"""gpt-oss goes to mlx-lm and comes from it, with its experts in MXFP4 or quantized anew."""

import json

import family_checks as checks
import program
import pytest
import reference
from conversions import IDS, edit_config, weights_of
from test_gpt_oss import YARN, write_both_forms
from test_mlx import assert_mlx_agrees, mlx_lm, mlx_logits, mlx_utils, mx, quantized_by_mlx, tuner
from test_models import assert_agrees, generate


@pytest.fixture(scope="module")
def for_mlx(tmp_path_factory):
    """mlx-lm reads RoPE's settings only under their old names, and always truncates."""
    folder = write_both_forms(tmp_path_factory.mktemp("gpt_oss")) / "mxfp4"
    return edit_config(folder, rope_parameters=None, rope_scaling=YARN | {"truncate": True})


@pytest.mark.parametrize("quantize", ["mxfp4", "affine4"])
def test_mlx_lm_in_both_directions(for_mlx, tmp_path, device, quantize):
    source = for_mlx
    if quantize != "mxfp4":  # mlx-lm keeps MXFP4 experts, and cannot read transposed ones
        source = tmp_path / "stacked"
        program.result("convert", model=for_mlx, output=source, format="mlx", quantize="none")
    theirs = quantized_by_mlx(source, tmp_path / "theirs", quantize)
    assert "model.layers.0.mlp.router.scales" in weights_of(theirs)
    assert_mlx_agrees(generate(theirs, device, **checks.SHORT_JOB), theirs)
    program.result("convert", model=source, output=tmp_path / "ours", quantize=quantize)
    assert_mlx_agrees(generate(tmp_path / "ours", device, **checks.SHORT_JOB), tmp_path / "ours")


def test_quantizing_leaves_mxfp4_experts_unless_it_saves_bits(for_mlx, tmp_path):
    for quantize, kept in (("affine3", None), ("affine8", 6)):
        result = program.result("convert", model=for_mlx, output=tmp_path / quantize, quantize=quantize)
        assert result["matrices"].get("mxfp4") == kept
        on_load = generate(for_mlx, "cpu", quantize=quantize, **checks.SHORT_JOB)
        assert_mlx_agrees(on_load, tmp_path / quantize)


@pytest.mark.parametrize("written", ["mlx", "hf"])
def test_mlx_lm_runs_our_bfloat16(for_mlx, tmp_path, written):
    program.result("convert", model=for_mlx, output=tmp_path, format=written, dtype="bfloat16")
    ours, exact = (mlx_logits(folder, ids=IDS[:12]) for folder in (tmp_path, for_mlx))
    assert (ours - exact).norm(dim=-1).median() < 0.1 * exact.norm(dim=-1).median()


def test_an_adapter_from_mlx_lm(for_mlx, tmp_path):
    settings = {"rank": 3, "scale": 1.5, "dropout": 0.0}
    model, _ = mlx_lm.load_model(for_mlx)
    model.freeze()
    tuner.linear_to_lora_layers(model, -1, settings)
    mx.random.seed(0)
    tensors = {k: 0.05 * mx.random.normal(v.shape) for k, v in mlx_utils.tree_flatten(model.trainable_parameters())}
    assert "model.layers.0.mlp.experts.up_proj.lora_b" in tensors
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": -1, "lora_parameters": settings}))

    answer = generate(for_mlx, "cpu", lora=tmp_path, **checks.SHORT_JOB)
    assert_mlx_agrees(answer, for_mlx, tmp_path)
    program.result("convert", lora=tmp_path, output=tmp_path / "peft", format="peft")
    assert_agrees(answer, reference.load(for_mlx, adapter=tmp_path / "peft").float(), 1e-4)
