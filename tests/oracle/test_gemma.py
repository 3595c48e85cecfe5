"""Gemma 3 and 4 agree with transformers and PEFT, and go to them and come from them."""

import json
import shutil

import family_checks
import program
import pytest
import reference
import torch
from conversions import edit_config, weights_of
from family_checks import loss_of, reference_loss
from test_expert_models import with_weights
from test_models import assert_agrees, assert_as_close_as_transformers, generate
from test_training import assert_gradients_as_close_as_peft, train
from tiny_models import FULL, GEMMA_SHAPES, SLIDING

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_config(source, folder, without=(), **changes):
    shutil.copytree(source, folder)
    config = {key: value for key, value in config_of(source).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def adapter_on_everything(tiny, name, folder):
    experts = EXPERTS if name == "gemma4_moe" else []
    return reference.make_adapter(tiny(name), folder, target_modules="all-linear", target_parameters=experts)


@pytest.mark.parametrize("name", GEMMA_SHAPES)
def test_prefill_and_decoding_past_the_window(tiny, device, name):
    assert_agrees(generate(tiny(name), device), reference.load(tiny(name)), 1e-4)


@pytest.mark.parametrize(
    ("name", "recompute"),
    [("gemma3-odd", False), ("gemma4-odd", False), ("gemma4-odd", True), ("gemma4-wide", False), ("gemma4_moe", False)],
)
def test_gradients_of_all_weights(tiny, dataset, tmp_path, device, name, recompute):
    """Shared keys and per-layer inputs collect theirs from several layers."""
    family_checks.check_gradients_of_all_weights(
        tiny(name), dataset, tmp_path, device, gradient_checkpointing=recompute
    )


@pytest.mark.parametrize("name", ["gemma4-odd", "gemma4_moe"])
def test_full_fine_tuning(tiny, dataset, tmp_path, device, name):
    family_checks.check_full_fine_tuning(tiny(name), dataset, tmp_path, device)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_moe", "gemma4_unified"])
def test_peft_loads_the_default_adapter(tiny, dataset, tmp_path, device, name):
    """For a multimodal checkpoint, AutoModelForCausalLM is the multimodal class."""
    family_checks.check_peft_loads_our_adapter(tiny(name), dataset, tmp_path, device)


def test_an_adapter_of_a_multimodal_checkpoint_resumes(tiny, dataset, tmp_path):
    flags = {"max_steps": 3, "save_steps": 2}
    train(tiny("gemma4"), dataset, tmp_path, "cpu", **flags)
    unbroken = (tmp_path / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "checkpoints" / "step_3")
    (tmp_path / "adapter_model.safetensors").unlink()
    train(tiny("gemma4"), dataset, tmp_path, "cpu", resume=True, **flags)
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize(("name", "recompute"), [("gemma4-odd", False), ("gemma4-odd", True), ("gemma4_moe", True)])
def test_gradients_of_an_adapter_on_everything(tiny, dataset, tmp_path, device, name, recompute):
    adapter = adapter_on_everything(tiny, name, tmp_path / "start")
    family_checks.check_adapter_gradients(
        tiny(name), adapter, dataset, tmp_path / "out", device, gradient_checkpointing=recompute
    )


@pytest.mark.parametrize("name", ["gemma3", "gemma4-odd", "gemma4_moe"])
def test_fusing(tiny, tmp_path, name):
    family_checks.check_fusing(tiny(name), adapter_on_everything(tiny, name, tmp_path / "adapter"), tmp_path / "fused")


def test_half_precision(tiny, dataset, tmp_path, device):
    folder = tiny("gemma4-wide")
    assert_as_close_as_transformers(folder, device, "bfloat16")
    assert_gradients_as_close_as_peft(folder, dataset, tmp_path, device, "bfloat16")


def test_the_embeddings_scale_is_rounded_to_the_type(tiny, tmp_path):
    """sqrt(20) is 4.46875 in bfloat16. Where no branch adds anything, the head sees the scaled embedding."""
    source = tiny("gemma3-odd", dtype=torch.bfloat16, final_logit_softcapping=None, rms_norm_eps=1e4)
    tensors = {key: -torch.ones_like(w) if ".post_" in key else w for key, w in weights_of(source).items()}
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], 2047)
    folder = with_weights(source, tmp_path / "model", tensors)
    answer = generate(folder, "cpu", dtype="bfloat16", temperature=1, seed=1, max_tokens=40)
    model = reference.load(folder, torch.bfloat16)
    hidden = model.model(torch.tensor([answer["prompt_ids"][-1:] + answer["token_ids"][:-1]])).last_hidden_state[0]
    expected = (hidden.float() @ model.lm_head.weight.float().T).log_softmax(-1)
    assert answer["logprobs"] == pytest.approx(reference.picked(expected, answer["token_ids"]).tolist(), abs=1e-4)


def test_a_teacher_and_a_student_have_their_own_caps(tiny, dataset, tmp_path):
    student, teacher = tiny("gemma4-wide"), tiny("gemma3-odd")
    flags = {"alpha": 1, "temperature": 2, "max_steps": 1, "batch_size": 30, "dtype": "float32"}
    program.result("distill", model=student, teacher=teacher, dataset=dataset, output=tmp_path, **flags)
    pairs = reference.examples(student, family_checks.records(30))
    ours, theirs = (
        torch.cat([(reference.log_probs(model, *pair) / 2).log_softmax(-1) for pair in pairs])
        for model in (reference.load(student), reference.load(teacher))
    )
    assert program.metrics(tmp_path)[0] == pytest.approx(
        4 * (theirs.exp() * (theirs - ours)).sum(-1).mean().item(), abs=1e-4
    )


def test_gemma_3s_published_keys(tiny, dataset, tmp_path):
    """The scaling is for the full layers alone."""
    source = tiny("gemma3-odd")
    keys = {"rope_theta": 1e5, "rope_local_base_freq": 1e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    without = ("rope_parameters", "layer_types", "tie_word_embeddings", "hidden_activation")
    folder = with_config(source, tmp_path / "model", without, sliding_window_pattern=2, **keys)
    assert loss_of(folder, dataset) == reference_loss(reference.load(source), source)


def test_gemma_4s_published_form(tiny, dataset, tmp_path):
    """The heads of the full layers have keys of their own, and sharing layers have unused keys."""
    source = tiny("gemma4-odd")
    tensors = weights_of(source)
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.4.self_attn.{part}.weight"] = tensors[f"model.layers.1.self_attn.{part}.weight"] + 1
    assert "per_layer_config" in config_of(source)
    heads = {"per_layer_config": None, "global_head_dim": 18, "num_global_key_value_heads": 1}
    folder = edit_config(with_weights(source, tmp_path / "model", tensors), **heads)
    done = program.run("eval", model=folder, dataset=dataset, json=True)
    assert "does not use" not in done.stderr
    assert json.loads(done.stdout)["loss"] == reference_loss(reference.load(source), source)


@pytest.mark.parametrize("ranks", [3, 6])
def test_ranks_pass_shared_keys_and_per_layer_inputs_on(tiny, processes, ranks):
    assert_agrees(generate(tiny("gemma4"), "cpu", ranks=ranks), reference.load(tiny("gemma4")), 1e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3-odd", "attn_logit_softcapping", 50.0),
        ("gemma3-odd", "use_bidirectional_attention", True),
        ("gemma3-odd", "hidden_activation", "silu"),
        ("gemma4-odd", "use_bidirectional_attention", "all"),
        ("gemma4-odd", "num_kv_shared_layers", 5),
        ("gemma4-odd", "vocab_size_per_layer_input", 400),
        ("gemma4-odd", "per_layer_config", {"0": {"intermediate_size": 7}}),
        ("gemma4-odd", "layer_types", [SLIDING, "linear_attention", *4 * [FULL]]),
    ],
)
def test_settings_that_we_lack_are_refused_by_name(tiny, tmp_path, name, key, value):
    folder = with_config(tiny(name), tmp_path / "model", **{key: value})
    assert key in program.refusal("infer", model=folder, prompt="What")["message"]
