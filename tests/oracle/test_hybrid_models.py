"""The families with recurrent layers agree with transformers and PEFT, and go to them and come from them."""

import json
import shutil

import family_checks
import program
import pytest
import reference
import torch
from conversions import edit_config, logits_of
from family_checks import loss_of, reference_loss
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from test_expert_models import with_weights
from test_models import PROMPT, assert_agrees, assert_as_close_as_transformers, generate
from test_training import WEIGHTS, assert_gradients_as_close_as_peft
from tiny_models import HYBRID_SHAPES
from transformers import AutoModelForImageTextToText

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]


@pytest.mark.parametrize("name", HYBRID_SHAPES)
def test_prefill_and_cached_decoding(tiny, device, name):
    model = reference.load(tiny(name))
    assert_agrees(generate(tiny(name), device), model, 1e-4)
    assert_agrees(generate(tiny(name), device, prompt="W", max_tokens=6), model, 1e-4)  # shorter than the convolution


def test_a_prompt_of_several_chunks(tiny, device):
    folder = tiny("qwen3_5", max_position_embeddings=8192)
    answer = generate(folder, device, prompt=PROMPT * (10 if device == "cpu" else 40), max_tokens=4)
    assert len(answer["prompt_ids"]) > (1024 if device == "cpu" else 4096)
    assert_agrees(answer, reference.load(folder), 1e-4)


@pytest.mark.parametrize("name", HYBRID_SHAPES)
def test_packed_records_never_see_each_other(tiny, device, dataset, name):
    assert loss_of(tiny(name), dataset, device) == reference_loss(reference.load(tiny(name)), tiny(name))


@pytest.mark.parametrize("name", ["qwen3_5-odd", "qwen3_5-wide", "qwen3_next"])
def test_gradients_of_all_weights(tiny, dataset, tmp_path, device, name):
    family_checks.check_gradients_of_all_weights(tiny(name), dataset, tmp_path, device)


@pytest.mark.parametrize("name", FAMILIES)
def test_full_fine_tuning_resumes_and_transformers_loads_it(tiny, dataset, tmp_path, device, name):
    family_checks.check_full_fine_tuning(tiny(name), dataset, tmp_path, device)


@pytest.mark.parametrize("name", FAMILIES)
def test_peft_loads_the_default_adapter(tiny, dataset, tmp_path, device, name):
    family_checks.check_peft_loads_our_adapter(tiny(name), dataset, tmp_path, device)
    adapted = {key.split(".")[-3] for key in load_file(tmp_path / WEIGHTS)}
    delta_net = ["in_proj_qkvz", "in_proj_ba", "out_proj"] if name == "qwen3_next" else DELTA_NET
    assert adapted == {*reference.PROJECTIONS, *delta_net}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_of_an_adapter_on_everything(tiny, dataset, tmp_path, device, name, recompute):
    experts = [] if name == "qwen3_5" else ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    adapter = reference.make_adapter(
        tiny(name), tmp_path / "start", target_modules="all-linear", target_parameters=experts
    )
    family_checks.check_adapter_gradients(
        tiny(name), adapter, dataset, tmp_path / "out", device, gradient_checkpointing=recompute
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(tiny, dataset, tmp_path, device, dtype):
    folder = tiny("qwen3_5-wide")
    assert_as_close_as_transformers(folder, device, dtype)
    assert_gradients_as_close_as_peft(folder, dataset, tmp_path, device, dtype, target_modules="all-linear")


def test_an_adapter_of_the_multimodal_class(tiny, dataset, tmp_path):
    """As Unsloth trains them: with nested names, and on the vision tower too."""
    folder = tiny("qwen3_5")
    torch.manual_seed(1)
    patterns = {"rank_pattern": {"language_model.layers.0.mlp.up_proj": 3}, "alpha_pattern": {"in_proj_z": 40}}
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **patterns)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), config)
    model.save_pretrained(tmp_path / "theirs")
    assert any(".visual." in key for key in load_file(tmp_path / "theirs" / WEIGHTS))
    expected = reference_loss(model, folder)
    assert loss_of(folder, dataset, lora=tmp_path / "theirs") == expected

    done = program.run("convert", lora=tmp_path / "theirs", output=tmp_path / "text", format="peft")
    assert "vision tower" in done.stderr
    through_peft = logits_of(reference.load(folder, adapter=tmp_path / "text"))
    torch.testing.assert_close(through_peft, logits_of(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, "granitemoe"])
def test_fusing(tiny, tmp_path, name):
    router = "router.weight" if name == "granitemoe" else "gate.weight"
    experts = [] if name == "qwen3_5" else [router, "experts.gate_up_proj", "experts.down_proj"]
    adapter = reference.make_adapter(
        tiny(name), tmp_path / "adapter", target_modules="all-linear", target_parameters=experts
    )
    printed = family_checks.check_fusing(tiny(name), adapter, tmp_path / "fused")
    assert ("vision tower" in printed) == name.startswith("qwen3_5")


def test_the_published_layout(tiny, dataset, tmp_path):
    """Fused experts, a head for multi-token prediction, and settings that only one level of the config has."""
    source = tiny("qwen3_5_moe")
    tensors = AutoModelForImageTextToText.from_pretrained(source).state_dict()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    folder = with_weights(source, tmp_path / "published", tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text = {key: value for key, value in text.items() if key not in ("layer_types", "tie_word_embeddings")}
    edit_config(folder, text_config=text | {"full_attention_interval": 2, "mtp_num_hidden_layers": 1})
    done = program.run("eval", model=folder, dataset=dataset, json=True)
    assert "does not use" not in done.stderr
    assert json.loads(done.stdout)["loss"] == reference_loss(reference.load(source), source)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_num_key_heads", 4),
        ("linear_key_head_dim", 512),
        ("linear_conv_kernel_dim", 1),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
    ],
)
def test_settings_that_we_lack_are_refused_by_name(tiny, tmp_path, key, value):
    folder = edit_config(shutil.copytree(tiny("qwen3_5-odd"), tmp_path / "model"), **{key: value})
    assert key in program.refusal("infer", model=folder, prompt="What")["message"]
