"""LFM2 and Nemotron-H go to mlx-lm and come from it, with its own names and convolutions."""

import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from family_checks import SHORT_JOB, as_published
from test_lfm2_and_nemotron import FAMILIES, long
from test_mlx import assert_mlx_agrees, mlx_logits, quantized_by_mlx
from test_models import generate
from test_training import train


@pytest.fixture
def published(tiny, tmp_path, name):
    return as_published(shutil.copytree(tiny(name), tmp_path / "published"), tmp_path / "converted")


@pytest.mark.parametrize("name", [pytest.param("lfm2", marks=long), "lfm2_moe", "nemotron_h"])
def test_conversions_by_mlx_lm_and_adapters_for_them(published, dataset, tmp_path, device):
    theirs = quantized_by_mlx(published, tmp_path / "theirs", "affine4")
    assert any(key.endswith("in_proj.scales") for key in weights_of(theirs))
    assert_mlx_agrees(generate(theirs, device, **SHORT_JOB), theirs)
    program.result("convert", model=theirs, output=tmp_path / "back", format="hf")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "back")), mlx_logits(theirs), rtol=0, atol=1e-3)

    train(theirs, dataset, tmp_path / "adapter", device, max_steps=3, learning_rate=1e-2)
    program.result("convert", lora=tmp_path / "adapter", output=tmp_path / "for-mlx", format="mlx-adapter")
    for adapter in ("adapter", "for-mlx"):
        assert_mlx_agrees(generate(theirs, device, lora=tmp_path / adapter, **SHORT_JOB), theirs, tmp_path / "for-mlx")


@pytest.mark.parametrize("name", [*FAMILIES, "nemotron_h-odd"])
def test_mlx_lm_runs_our_conversions(tiny, tmp_path, name):
    quantize = None if name.endswith("odd") else "affine4"
    program.result("convert", model=tiny(name), output=tmp_path / "ours", format="mlx", quantize=quantize)
    assert_mlx_agrees(generate(tmp_path / "ours", "cpu", **SHORT_JOB), tmp_path / "ours")
