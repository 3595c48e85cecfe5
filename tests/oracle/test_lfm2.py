"""What is peculiar to LFM2's configs."""

import json
import shutil

import program
import pytest
import reference
from conversions import edit_config, weights_of
from family_checks import loss_of, reference_loss


@pytest.mark.parametrize(("multiplier", "width"), [(1.0, 128), (1.3, 192)])
def test_the_mlp_has_two_thirds_of_the_stated_width_rounded_up(tiny, dataset, multiplier, width):
    folder = tiny("lfm2", block_ffn_dim_multiplier=multiplier)
    assert len(weights_of(folder)["model.layers.0.feed_forward.w1.weight"]) == width
    assert loss_of(folder, dataset) == reference_loss(reference.load(folder), folder)


def test_the_spelling_of_the_first_releases(tiny, dataset, tmp_path):
    folder = shutil.copytree(tiny("lfm2"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"):
        del config[key]
    config |= {"full_attn_idxs": [1], "block_ff_dim": 160, "tie_embedding": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert loss_of(folder, dataset) == reference_loss(reference.load(tiny("lfm2")), folder)


@pytest.mark.parametrize(
    ("key", "value"), [("conv_L_cache", 9), ("layer_types", ["conv", "sliding_attention", "conv"])]
)
def test_settings_that_we_lack_are_refused_by_name(tiny, tmp_path, key, value):
    folder = edit_config(shutil.copytree(tiny("lfm2"), tmp_path / "model"), **{key: value})
    assert key in program.refusal("infer", model=folder, prompt="What")["message"]


def test_an_untied_head_is_refused_for_mlx_lm(tiny, tmp_path):
    refusal = program.refusal("convert", model=tiny("lfm2-odd"), output=tmp_path / "mlx", format="mlx")
    assert "tie_word_embeddings" in refusal["message"]
