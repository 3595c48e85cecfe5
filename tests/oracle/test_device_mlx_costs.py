"""Counts that stand in for the MLX device's speed, and its memory."""

import shutil

import program
import pytest
from conversions import edit_config
from family_checks import as_published
from test_device_mlx import cases, long, pytestmark  # noqa: F401
from tiny_models import records, write_jsonl

mlx_counts = pytest.importorskip("mlx_counts")

SENTENCE = "What is 12 plus 30 plus 7? "


def assert_within_the_plan(*words, **job):
    planned = program.result("plan", *words, device="mlx", **job)["peak_bytes"]["cpu"]
    peak = program.peak_seen_from_outside(program.command(*words, device="mlx", **job), "cpu")
    print(f"{peak / 2**20:.0f} of {planned / 2**20:.0f} MiB")
    assert peak <= planned


@pytest.mark.parametrize("quantize", [None, "affine4"])
def test_a_decoding_step_waits_once_and_copies_neither_weights_nor_history(tiny, quantize):
    folder = tiny("qwen3", num_hidden_layers=4)
    short, longer = (
        mlx_counts.ours(folder, SENTENCE * repeats, fuse=False, dtype="bfloat16", quantize=quantize)[0]
        for repeats in (1, 12)
    )
    assert short["waits"] == longer["waits"] == 1
    assert [short[key] for key in ("ops", "copied_bytes", "stored_bytes")] == [
        longer[key] for key in ("ops", "copied_bytes", "stored_bytes")
    ]
    # With float32 copies of activations, but still less than the layers' matrices would be at 4 bits.
    assert short["copied_bytes"] + short["stored_bytes"] < 4 * (128 * 1024 + 512 * 128 + 3 * 128 * 256) / 2 / 2


@long
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "real"])
def test_a_decoding_step_builds_no_more_ops_than_mlx_lm(tiny, tmp_path, request, name):
    """Both compile their formulas, as on a Mac. Here that runs g++."""
    if name == "real":
        folder = request.getfixturevalue("real_model")
    else:
        source = tiny(name, num_hidden_layers=8)
        folder = as_published(shutil.copytree(source, tmp_path / "model"), tmp_path / "converted")
    ours, ids = mlx_counts.ours(folder, SENTENCE, fuse=True, dtype="bfloat16" if name == "real" else "float32")
    theirs = mlx_counts.mlx_lms(folder, ids, fuse=True)
    print(ours, theirs)
    assert ours["ops"] <= theirs["ops"]
    assert ours["waits"] == 1


@pytest.mark.parametrize("steps", cases([4], [200]))
def test_training_stays_within_the_plan(tiny, dataset, tmp_path, steps):
    job = {"model": tiny("qwen3_5_moe"), "dataset": dataset, "output": tmp_path / "out", "max_steps": steps}
    job |= {"eval_dataset": write_jsonl(tmp_path / "eval.jsonl", records(4)), "batch_size": 2}
    assert_within_the_plan("train", **job, eval_steps=max(2, steps // 10), save_steps=max(2, steps // 10))


@pytest.mark.parametrize("tokens", cases([2048], [32768]))
def test_a_long_prompt_stays_within_the_plan(tiny, tmp_path, tokens):
    """All scores of the longer prompt's last chunk would take more than the plan."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    edit_config(folder, max_position_embeddings=40000, **sizes)
    job = {"model": folder, "random_weights": True, "prompt": "7" * tokens, "max_tokens": 2, "dtype": "float32"}
    assert_within_the_plan("infer", **job)
