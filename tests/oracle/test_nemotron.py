"""What is peculiar to Nemotron-H's configs, names and adapters."""

import json
import math
import shutil

import family_checks
import program
import pytest
import reference
import torch
from conversions import edit_config, weights_of
from family_checks import loss_of, reference_loss
from safetensors.torch import load_file, save_file
from test_expert_models import with_weights
from test_training import WEIGHTS

LAYERS = ["mamba", "moe", "attention", "mamba", "mlp"]


@pytest.mark.parametrize(
    "spelling",
    [
        {"hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5, "time_step_limit": [0.0, math.inf]},
        {"layers_block_type": LAYERS, "num_nextn_predict_layers": 1, "mtp_layers_block_type": ["attention", "moe"]},
    ],
)
def test_the_published_layout(tiny, dataset, tmp_path, spelling):
    """With remote code that is not needed, a head for multi-token prediction, and a RoPE that nothing reads."""
    source = tiny("nemotron_h")
    tensors = weights_of(source)
    assert {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.0.up_proj.weight"} <= set(tensors)
    folder = with_weights(source, tmp_path / "published", tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(2, 2)})
    config = json.loads((folder / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"rope_theta": 10000, "partial_rotary_factor": 1.0, "norm_eps": 1e-5, "sliding_window": None}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config | spelling))
    done = program.run("eval", model=folder, dataset=dataset, json=True)
    assert "does not use" not in done.stderr
    assert json.loads(done.stdout)["loss"] == reference_loss(reference.load(source), source)


def test_the_names_of_transformers_class(tiny, dataset, tmp_path):
    model = reference.load(tiny("nemotron_h"))
    assert "model.layers.1.mixer.experts.up_proj" in model.state_dict()
    folder = with_weights(tiny("nemotron_h"), tmp_path / "model", model.state_dict())
    assert loss_of(folder, dataset) == reference_loss(model, folder)


def test_the_tiny_model_shows_the_pitfalls(tiny):
    """A width of expand * hidden_size, steps clamped to time_step_min, or one norm for all groups would not agree."""
    model = reference.load(tiny("nemotron_h"))
    config, mixer = model.config, model.model.layers[0].mixer
    assert mixer.out_proj.in_features != config.expand * config.hidden_size
    assert torch.nn.functional.softplus(mixer.dt_bias).max() < config.time_step_min / 10
    assert config.n_groups > 1


def test_an_adapter_that_was_trained_with_the_makers_code(tiny, dataset, tmp_path):
    folder = tiny("nemotron_h")
    adapter = reference.make_adapter(folder, tmp_path / "adapter", target_modules=["in_proj", "q_proj"])
    expected = reference_loss(reference.load(folder, adapter=adapter), folder)
    tensors = load_file(adapter / WEIGHTS)
    save_file({key.replace(".model.layers", ".backbone.layers"): tensors[key] for key in tensors}, adapter / WEIGHTS)
    assert loss_of(folder, dataset, lora=adapter) == expected


def test_all_linear_leaves_out_what_peft_refuses(tiny, dataset, tmp_path):
    family_checks.check_peft_loads_our_adapter(
        tiny("nemotron_h-odd"), dataset, tmp_path, "cpu", target_modules="all-linear"
    )
    assert not any("out_proj" in key for key in load_file(tmp_path / WEIGHTS))


def test_an_adapter_on_the_embedding_has_its_name(tiny, dataset, tmp_path):
    folder = tiny("nemotron_h-wide")
    adapter = reference.make_adapter(folder, tmp_path / "start", target_modules=["embeddings", "in_proj"])
    assert loss_of(folder, dataset, lora=adapter) == reference_loss(reference.load(folder, adapter=adapter), folder)
    family_checks.check_peft_loads_our_adapter(folder, dataset, tmp_path / "out", "cpu", lora=adapter)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_groups", 3),
        ("ssm_state_size", 512),
        ("time_step_limit", [0.001, 0.1]),
        ("mlp_hidden_act", "silu"),
        ("sliding_window", 8),
        ("num_hidden_layers", 4),
        ("layers_block_type", [*LAYERS[:4], "conv"]),
    ],
)
def test_settings_that_we_lack_are_refused_by_name(tiny, tmp_path, key, value):
    folder = edit_config(shutil.copytree(tiny("nemotron_h"), tmp_path / "model"), **{key: value})
    assert key in program.refusal("infer", model=folder, prompt="What")["message"]
