"""The families with experts agree with transformers, however their checkpoints are laid out."""

import json
import shutil

import large_models
import program
import pytest
import reference
import torch
from conversions import edit_config, logits_of, weights_of
from safetensors.torch import save_file
from test_models import PROMPT, assert_agrees, assert_as_close_as_transformers, generate
from test_training import train
from tiny_models import EXPERT_SHAPES, make_tokenizer, records
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = [name for name in EXPERT_SHAPES if not name.endswith("-odd")]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def with_weights(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", EXPERT_SHAPES)
def test_prefill_decode_and_loss(tiny, device, dataset, name):
    model = reference.load(tiny(name))
    assert_agrees(generate(tiny(name), device), model, 1e-4)
    # From fewer tokens than index_topk to more.
    assert_agrees(generate(tiny(name), device, prompt="What is"), model, 1e-4)
    ours = program.result("eval", model=tiny(name), dataset=dataset, device=device)["loss"]
    assert ours == pytest.approx(
        reference.mean_loss(model, reference.examples(tiny(name), records(30))).item(), abs=1e-4
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_full_fine_tuning(tiny, dataset, tmp_path, device, name):
    train(tiny(name), dataset, tmp_path, device, fine_tune_type="full", max_steps=3, weight_decay=0.5)
    model = reference.load(tiny(name))
    pairs = reference.examples(tiny(name), records(30))
    losses, norms = reference.train(model, pairs, steps=3, batch_size=4, learning_rate=1e-3, weight_decay=0.5)
    assert program.metrics(tmp_path) == pytest.approx(losses, abs=1e-4)
    assert program.metrics(tmp_path, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert reference.relative_error(reference.load(tmp_path).state_dict(), model.state_dict()) < 1e-4


def test_sparse_attention_over_several_chunks(tiny, device):
    folder = tiny("glm_moe_dsa", num_hidden_layers=2, indexer_types=None, index_topk_pattern="FS", index_topk=300)
    answer = generate(folder, device, prompt=" ".join(row["output"] for row in records(36)), max_tokens=4)
    assert len(answer["prompt_ids"]) > 1024
    assert_agrees(answer, reference.load(folder), 1e-4)


def test_shared_indexers_follow_their_schedule(tiny, tmp_path):
    folder = edit_config(
        shutil.copytree(tiny("glm_moe_dsa"), tmp_path / "model"),
        indexer_types=None,
        index_topk_freq=4,
        index_skip_topk_offset=1,
    )
    assert generate(folder, "cpu")["logprobs"] == generate(tiny("glm_moe_dsa"), "cpu")["logprobs"]


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16(tiny, device, name):
    assert_as_close_as_transformers(tiny(name), device, "bfloat16")


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3"])
def test_fused_experts_load_and_prediction_layers_are_skipped(tiny, tmp_path, name):
    model = reference.load(tiny(name))
    tensors = model.state_dict() | {f"model.layers.{model.config.num_hidden_layers}.eh_proj.weight": torch.ones(2, 2)}
    assert any(key.endswith(".mlp.experts.gate_up_proj") for key in tensors)
    folder = edit_config(with_weights(tiny(name), tmp_path / "fused", tensors), num_nextn_predict_layers=1)
    assert generate(folder, "cpu")["logprobs"] == generate(tiny(name), "cpu")["logprobs"]
    assert "does not use" not in program.run("infer", model=folder, prompt="1", max_tokens=1).stderr


def block_fp8(weight):
    """The codes, scales and decoded values of a matrix, or of a stack of them."""
    rows, cols = weight.shape[-2:]
    blocks = torch.nn.functional.pad(weight, (0, -cols % 128, 0, -rows % 128))
    scales = blocks.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).abs().amax((-1, -3)) / 448
    wide = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :cols]
    codes = (weight / wide).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * wide


@pytest.mark.parametrize(("name", "fused"), [("minimax_m2", False), ("deepseek_v32", False), ("deepseek_v32", True)])
def test_block_fp8(tiny, tmp_path, device, name, fused):
    source = tiny(name, hidden_size=144, intermediate_size=136, moe_intermediate_size=136, initializer_range=0.05)
    exact = reference.load(source).state_dict() if fused else weights_of(source)
    stored, decoded = dict(exact), dict(exact)
    for key, weight in exact.items():
        if weight.ndim > 1 and ".layers." in key and not key.endswith(("gate.weight", "weights_proj.weight")):
            stored[key], stored[key + "_scale_inv"], decoded[key] = block_fp8(weight)
    folder = edit_config(with_weights(source, tmp_path / "fp8", stored), quantization_config=FP8)
    assert_agrees(generate(folder, device), reference.load(with_weights(source, tmp_path / "decoded", decoded)), 1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_conversion_keeps_the_makers_layout(tiny, tmp_path, name):
    program.result("convert", model=tiny(name), output=tmp_path / "mlx", format="mlx")
    assert any(".switch_mlp." in key for key in weights_of(tmp_path / "mlx"))
    program.result("convert", model=tmp_path / "mlx", output=tmp_path / "hf", format="hf")
    torch.testing.assert_close(weights_of(tmp_path / "hf"), weights_of(tiny(name)), rtol=0, atol=0)
    assert torch.equal(logits_of(reference.load(tmp_path / "hf")), logits_of(reference.load(tiny(name))))


@pytest.mark.parametrize("quantize", ["affine3-g32", "mxfp4", "nf4-g32"])
def test_random_weights_are_a_checkpoint_quantized(tiny, tmp_path, device, quantize):
    source = tiny("glm_moe_dsa", hidden_size=160)
    program.result("convert", model=source, output=tmp_path, random_weights=True, seed=5)
    made = generate(source, device, random_weights=True, seed=5, quantize=quantize)
    assert made["logprobs"] == generate(tmp_path, device, quantize=quantize)["logprobs"]


def test_random_weights_spread_decoding_over_the_experts(tiny, tmp_path):
    sizes = {"vocab_size": 4096, "hidden_size": 256, "moe_intermediate_size": 32, "num_hidden_layers": 8}
    # The larger range gives these narrow layers the gain of the real ones.
    source = large_models.write_config(tmp_path / "config", large_models.QWEN3_30B_A3B, initializer_range=0.05, **sizes)
    make_tokenizer().save_pretrained(source)
    program.result("convert", model=source, output=tmp_path / "model", random_weights=True)
    answer = generate(tmp_path / "model", "cpu", prompt="What is", max_tokens=64)
    ids = torch.tensor([answer["prompt_ids"] + answer["token_ids"]])
    for logits in reference.load(tmp_path / "model")(ids, output_router_logits=True).router_logits:
        assert len(logits.topk(8).indices.unique()) > 96  # of 128


@pytest.mark.parametrize(
    ("config", "quantize", "bits", "published"),
    [
        (large_models.GLM_5_2, "mxfp4", 4.25, 744e9),
        (large_models.MINIMAX_M2_5, "affine4", 4.5, 229e9),
        (large_models.MINIMAX_M2_5 | {"quantization_config": FP8}, None, 8.25, 229e9),
        (large_models.QWEN3_30B_A3B, None, 16, 30.5e9),
        (large_models.GEMMA_4_26B_A4B, None, 16, 25.2e9),
        (large_models.GEMMA_4_E2B, None, 16, 4.63e9),
    ],
)
def test_plans_of_whole_models(tmp_path, config, quantize, bits, published):
    plain = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain)).num_parameters()
    assert weights == pytest.approx(published, rel=0.01)
    make_tokenizer().save_pretrained(large_models.write_config(tmp_path, config))
    job = {"model": tmp_path, "prompt": PROMPT, "quantize": quantize, "device": "cpu", "offload": "off"}
    plan = json.loads(program.run("plan", "infer", **job, json=True).stdout)
    assert plan["parts"]["cpu"]["weights"] == pytest.approx(weights * bits / 8, rel=0.02)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}),
        ("qwen3_moe", {"num_local_experts": 2000}),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("minimax_m2", {"attn_type_list": [1, 0]}),
        ("minimax_m2", {"rotary_dim": 64}),
        ("minimax_m2", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"topk_group": 5}),
        ("deepseek_v3", {"kv_lora_rank": 1024}),
        ("deepseek_v32", {"index_topk": 10000}),
        ("deepseek_v32", {"index_head_dim": 4}),
        ("deepseek_v32", {"q_lora_rank": None}),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 6}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("glm_moe_dsa", {"mlp_layer_types": ["dense"]}),
    ],
)
def test_settings_are_refused_by_name(tiny, tmp_path, name, changes):
    folder = edit_config(shutil.copytree(tiny(name), tmp_path / "model"), **changes)
    assert f"'{next(iter(changes))}'" in program.refusal("infer", model=folder, prompt="1")["message"]


def test_a_missing_expert_is_named(tiny, tmp_path):
    tensors = weights_of(tiny("minimax_m2"))
    name = "model.layers.1.block_sparse_moe.experts.5.w3.weight"
    del tensors[name]
    folder = with_weights(tiny("minimax_m2"), tmp_path / "model", tensors)
    assert name in program.refusal("infer", model=folder, prompt="1")["message"]
    assert "model_type" in program.refusal("convert", model=tiny("minimax_m2"), output=tmp_path / "a.gguf")["message"]


def test_offloaded_latent_attention(tiny, tmp_path):
    """kv_b_proj takes two turns of the slot, which cuts it inside a head."""
    sizes = {"num_attention_heads": 20, "kv_lora_rank": 512, "qk_nope_head_dim": 100, "v_head_dim": 128}
    folder = tiny("deepseek_v3", num_key_value_heads=20, num_hidden_layers=6, initializer_range=0.03, **sizes)
    job = {"model": folder, "device": "cpu", "prompt": "What is 12?", "max_tokens": 4, "temperature": 0}
    parts = program.result("plan", "infer", **job)["parts"]["cpu"]
    done = program.run("infer", **job, max_memory=sum(parts.values()) - parts["weights"] // 3, json=True)
    assert "Offloaded to disk" in done.stderr
    assert json.loads(done.stdout)["logprobs"] == program.result("infer", **job)["logprobs"]
