"""Gemma 3 and 4 go to mlx-lm and come from it."""

import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from family_checks import SHORT_JOB, as_published
from test_mlx import assert_mlx_agrees, mlx_logits, quantized_by_mlx
from test_models import generate
from test_training import train


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_moe", "gemma4_unified"])
def test_conversions_to_and_from_mlx_lm(tiny, dataset, tmp_path, name):
    published = as_published(shutil.copytree(tiny(name), tmp_path / "published"), tmp_path / "converted")
    assert_mlx_agrees(generate(tiny(name), "cpu", **SHORT_JOB), tmp_path / "converted")
    theirs = quantized_by_mlx(published, tmp_path / "theirs", "affine8")
    assert any(key.endswith("o_proj.scales") for key in weights_of(theirs))
    program.result("convert", model=theirs, output=tmp_path / "back", format="hf")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "back")), mlx_logits(theirs), rtol=0, atol=1e-3)

    train(theirs, dataset, tmp_path / "adapter", "cpu", max_steps=2, learning_rate=1e-2)
    program.result("convert", lora=tmp_path / "adapter", output=tmp_path / "for-mlx", format="mlx-adapter")
    assert_mlx_agrees(generate(theirs, "cpu", lora=tmp_path / "adapter", **SHORT_JOB), theirs, tmp_path / "for-mlx")
