"""gpt-oss agrees with transformers and PEFT, from OpenAI's MXFP4 files and from BF16 copies."""

import json

import family_checks as checks
import large_models
import program
import pytest
import reference
import torch
from conversions import edit_config, logits_of, weights_of
from served import complete
from test_expert_models import with_weights
from test_models import PROMPT, assert_agrees, assert_as_close_as_transformers, generate
from test_serve_results import serve
from test_training import first_gradients, train
from tiny_models import BASE, make_tokenizer, records
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 64}
# As 2,880 is, the widths are no multiple of 128.
SHAPE = BASE | {"hidden_size": 192, "intermediate_size": 64, "head_dim": 16, "sliding_window": 9, "eos_token_id": 2}
SHAPE |= {"num_local_experts": 5, "num_experts_per_tok": 2, "initializer_range": 0.06, "rope_parameters": YARN}
EVERYTHING = {"r": 3, "target_modules": ["q_proj", "v_proj", "o_proj"]}
EVERYTHING["target_parameters"] = ["router.weight", "experts.gate_up_proj", "experts.down_proj"]
DOWN = "model.layers.0.mlp.experts.down_proj"
BLOCKS = "model.layers.1.mlp.experts.gate_up_proj_blocks"
pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")


def write_both_forms(folder, **changes):
    """The same weights in `folder`/mxfp4, as OpenAI publishes them, and decoded in `folder`/dense."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **json.loads(json.dumps(SHAPE | changes))))
    packed = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            shape = (parameter.shape[0], parameter.shape[2], parameter.shape[1] // 32)
            # Gates and ups are large enough to be clamped.
            exponent = 124 if "gate_up" in name else 118
            packed[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            packed[name + "_scales"] = torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8)
            planes = packed[name + "_blocks"], packed[name + "_scales"]
            parameter.data = convert_moe_packed_tensors(*planes, dtype=torch.float32)
            continue
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.data += (2 if name.endswith("sinks") else 0.2) * torch.randn_like(parameter)
        packed[name] = parameter.data
    model.save_pretrained(folder / "dense")
    make_tokenizer().save_pretrained(folder / "dense")
    with_weights(folder / "dense", folder / "mxfp4", packed)
    edit_config(folder / "mxfp4", quantization_config=large_models.GPT_OSS_20B["quantization_config"])
    return folder


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    return write_both_forms(tmp_path_factory.mktemp("gpt_oss"))


@pytest.fixture(scope="module")
def dense(forms):
    return forms / "dense"


@pytest.fixture(scope="module")
def mxfp4(forms):
    return forms / "mxfp4"


@pytest.fixture(scope="module")
def adapter(dense, tmp_path_factory):
    return reference.make_adapter(dense, tmp_path_factory.mktemp("adapter"), **EVERYTHING)


@pytest.mark.parametrize("form", ["mxfp4", "dense"])
def test_prefill_decoding_and_packed_records(forms, dense, dataset, device, form):
    model = reference.load(dense)
    assert_agrees(generate(forms / form, device), model, 1e-4)
    assert_agrees(generate(forms / form, device, prompt="What is"), model, 1e-4)  # decodes out of the window
    assert checks.loss_of(forms / form, dataset, device) == checks.reference_loss(model, dense)


def test_bfloat16(dense, device):
    assert_as_close_as_transformers(dense, device, "bfloat16")


def gate_before_up(layer):
    for fused in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.gate_up_proj_bias):
        fused.copy_(fused.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2).clone())


def high_nibble_first(layer):
    down = layer.mlp.experts.down_proj
    down.copy_(down.unflatten(1, (-1, 2)).flip(2).flatten(1, 2))


def softmax_before_top_k(layer):
    def weigh(_module, _inputs, output):
        return output[0], output[0].softmax(-1).gather(1, output[2]), output[2]

    layer.mlp.router.register_forward_hook(weigh)


MISREADINGS = {
    "no sinks": lambda layer: layer.self_attn.sinks.fill_(-1e9),
    "scaled sinks": lambda layer: layer.self_attn.sinks.mul_(layer.self_attn.scaling),
    "no output bias": lambda layer: layer.self_attn.o_proj.bias.zero_(),
    "no router bias": lambda layer: layer.mlp.router.bias.zero_(),
    "no gate and up biases": lambda layer: layer.mlp.experts.gate_up_proj_bias.zero_(),
    "no down bias": lambda layer: layer.mlp.experts.down_proj_bias.zero_(),
    "softmax before top-k": softmax_before_top_k,
    "gate before up": gate_before_up,
    "high nibble first": high_nibble_first,
    "no clamp": {"swiglu_limit": 1e9},
    "plain SiLU": {"swiglu_alpha": 1.0},
    "truncated YaRN": {"rope_parameters": YARN | {"truncate": True, "rope_theta": 150000.0}},
    "window in odd layers": {"layer_types": ["full_attention", "sliding_attention"]},
    "wider window": {"sliding_window": 10},
}


@pytest.fixture(scope="module")
def answer(mxfp4):
    return generate(mxfp4, "cpu")


@pytest.mark.parametrize("name", MISREADINGS)
@torch.no_grad()
def test_a_misreading_would_show(dense, answer, name):
    """The comparisons above are worth as much as this checkpoint is sensitive."""
    mistake = MISREADINGS[name]
    model = AutoModelForCausalLM.from_pretrained(dense, **({} if callable(mistake) else mistake))
    for layer in model.model.layers if callable(mistake) else ():
        mistake(layer)
    theirs = reference.picked(
        reference.log_probs(model, answer["prompt_ids"], answer["token_ids"]), answer["token_ids"]
    )
    assert (torch.tensor(answer["logprobs"]) - theirs).abs().max() > 1e-2


def test_square_experts_and_settings_of_its_own(tmp_path):
    """As in the published models, no shape tells that down_proj is transposed. Its rows take several bands to read."""
    sizes = {"hidden_size": 544, "intermediate_size": 544, "num_hidden_layers": 1, "num_local_experts": 3}
    folder = write_both_forms(tmp_path, **sizes, swiglu_limit=3.0, swiglu_alpha=1.2, attention_bias=False) / "dense"
    edit_config(folder, layer_types=None, rope_parameters=None, max_position_embeddings=131072)
    assert_agrees(generate(folder, "cpu", **checks.SHORT_JOB), reference.load(folder), 1e-4)
    program.result("convert", model=folder, output=tmp_path / "half", dtype="bfloat16")
    assert torch.equal(weights_of(tmp_path / "half")[DOWN], weights_of(folder)[DOWN].bfloat16())
    assert_agrees(generate(tmp_path / "half", "cpu", **checks.SHORT_JOB), reference.load(tmp_path / "half"), 1e-4)
    assert "'swiglu_limit'" in program.refusal("convert", model=folder, output=tmp_path / "a", format="mlx")["message"]


def test_gradients_of_all_weights(mxfp4, dense, dataset, tmp_path, device):
    ours = first_gradients(mxfp4, dataset, tmp_path, device, fine_tune_type="full")
    theirs = reference.gradients(reference.load(dense), reference.examples(dense, records(4)))
    for name in [name for name in theirs if ".experts." in name]:
        block, leaf = name.split(".experts.")
        kind = "bias" if leaf.endswith("_bias") else "weight"
        parts = ["gate_proj", "up_proj"] if leaf.startswith("gate_up") else ["down_proj"]
        fused = torch.stack([ours.pop(f"{block}.experts.{part}.{kind}") for part in parts], 2).flatten(1, 2)
        ours[name] = fused if kind == "bias" else fused.mT
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert reference.relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name


def test_full_fine_tuning(dense, dataset, tmp_path, device):
    checks.check_full_fine_tuning(dense, dataset, tmp_path, device)


def test_pefts_adapter_over_mxfp4_experts(mxfp4, dense, adapter, dataset, tmp_path, device):
    model = reference.load(dense, adapter=adapter)
    assert_agrees(generate(mxfp4, device, lora=adapter), model, 1e-4)
    ours = first_gradients(mxfp4, dataset, tmp_path, device, lora=adapter, gradient_checkpointing=True)
    theirs = reference.gradients(model, reference.examples(dense, records(4)))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert reference.relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name


def test_peft_loads_our_adapter_and_it_resumes(mxfp4, dense, dataset, tmp_path, device):
    flags = {"target_modules": "all-linear", "lora_r": 4, "learning_rate": 1e-2, "lr_schedule": "constant"}
    train(mxfp4, dataset, tmp_path / "whole", device, max_steps=3, **flags)
    model = reference.load(dense, adapter=tmp_path / "whole")
    assert all(tensor.any() for name, tensor in model.named_parameters() if ".lora_B." in name)
    assert model.peft_config["default"].target_parameters == ["down_proj", "gate_up_proj", "router.weight"]
    tuned = generate(mxfp4, device, lora=tmp_path / "whole")
    assert_agrees(tuned, model, 1e-4)
    for steps in (2, 3):
        train(mxfp4, dataset, tmp_path / "broken", device, max_steps=steps, resume=True, **flags)
    assert generate(mxfp4, device, lora=tmp_path / "broken")["logprobs"] == pytest.approx(tuned["logprobs"], abs=1e-4)


def test_conversions_keep_every_bit(mxfp4, dense, tmp_path):
    def converted(model, name, **flags):
        program.result("convert", model=model, output=tmp_path / name, max_shard_size="200KB", **flags)
        return weights_of(tmp_path / name)

    assert (
        "ignores YaRN's truncate" in program.run("convert", model=mxfp4, output=tmp_path / "mlx", format="mlx").stderr
    )
    torch.testing.assert_close(converted(tmp_path / "mlx", "back", format="hf"), weights_of(mxfp4), rtol=0, atol=0)
    torch.testing.assert_close(converted(mxfp4, "decoded", quantize="none"), weights_of(dense), rtol=0, atol=0)
    halved = {name: tensor.bfloat16() for name, tensor in weights_of(dense).items()}
    torch.testing.assert_close(converted(dense, "bf16", dtype="bfloat16"), halved, rtol=0, atol=0)
    widened = {name: tensor.float() for name, tensor in halved.items()}
    torch.testing.assert_close(converted(tmp_path / "bf16", "wide", dtype="float32"), widened, rtol=0, atol=0)
    expected = logits_of(reference.load(dense))
    for name in ("back", "decoded"):
        assert torch.equal(logits_of(reference.load(tmp_path / name).float()), expected)


def test_fusing_decodes_only_experts_that_change(mxfp4, dense, adapter, tmp_path):
    attention = reference.make_adapter(dense, tmp_path / "attention", target_modules=["q_proj", "o_proj"])
    for lora, keeps_mxfp4 in ((attention, True), (adapter, False)):
        fused = tmp_path / str(keeps_mxfp4)
        program.result("fuse", model=mxfp4, lora=lora, output=fused)
        assert (BLOCKS in weights_of(fused)) == keeps_mxfp4
        expected = logits_of(reference.load(dense, adapter=lora))
        torch.testing.assert_close(logits_of(reference.load(fused).float()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("quantize", [None, "none"])
def test_experts_are_paged_from_the_disk(tmp_path, quantize):
    sizes = {"vocab_size": 512, "hidden_size": 576, "intermediate_size": 320, "num_attention_heads": 8}
    sizes |= {"num_hidden_layers": 1 if quantize else 4}
    source = large_models.write_config(tmp_path / "config", large_models.GPT_OSS_20B, **sizes)
    make_tokenizer().save_pretrained(source)
    program.result("convert", model=source, output=tmp_path / "model", random_weights=True, quantize=quantize)
    assert (BLOCKS in weights_of(tmp_path / "model")) == (quantize is None)
    job = {"model": tmp_path / "model", "device": "cpu", "prompt": "What is 12?", "max_tokens": 6, "temperature": 0}
    parts = program.result("plan", "infer", **job)["parts"]["cpu"]
    paged = program.result("infer", **job, max_memory=sum(parts.values()) - parts["weights"] // 2)
    assert paged["experts_per_token"]["disk_misses"] > 0
    assert paged["logprobs"] == program.result("infer", **job)["logprobs"]


def test_serving_an_adapter_from_the_prefix_cache(mxfp4, dense, tmp_path, device):
    lora = reference.make_adapter(dense, tmp_path / "lora", **EVERYTHING | {"target_parameters": ["router.weight"]})
    expected = generate(mxfp4, device, lora=lora)
    assert_agrees(expected, reference.load(dense, adapter=lora), 1e-4)
    with serve(tmp_path, mxfp4, device, "--lora", f"tuned={lora}") as server:
        answers = [complete(server, expected["prompt_ids"], 24, model="tuned") for _ in range(2)]
    assert answers[0].cached == 0 < answers[1].cached
    for served in answers:
        assert served.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.usefixtures("processes")
def test_ranks(mxfp4, dense):
    assert_agrees(generate(mxfp4, "cpu", ranks=2, threads=1), reference.load(dense), 1e-4)


@pytest.mark.parametrize("changes", [{}, {"num_hidden_layers": 36, "num_local_experts": 128}], ids=["20b", "120b"])
def test_plans_of_the_published_models(tmp_path, changes):
    config = large_models.GPT_OSS_20B | changes
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | {"quantization_config": None}))
    stored = sum(p.numel() * (4.25 if p.ndim == 3 else 16) / 8 for p in model.parameters())
    make_tokenizer().save_pretrained(large_models.write_config(tmp_path, config))
    plan = program.run("plan", "infer", model=tmp_path, prompt=PROMPT, device="cpu", offload="off", json=True).stdout
    assert json.loads(plan)["parts"]["cpu"]["weights"] == pytest.approx(stored, rel=0.02)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (BLOCKS, None),
        (BLOCKS, lambda blocks: blocks.flatten(-2)),
        (BLOCKS.replace("blocks", "scales"), None),
        (BLOCKS.replace("blocks", "scales"), lambda scales: scales.float()),
        (BLOCKS.replace("blocks", "bias"), None),
        (BLOCKS.replace("blocks", "bias"), lambda bias: bias[:, ::2]),
    ],
)
def test_a_damaged_tensor_is_named(mxfp4, tmp_path, name, damage):
    tensors = weights_of(mxfp4)
    whole = tensors.pop(name)
    folder = with_weights(mxfp4, tmp_path / "model", tensors | ({name: damage(whole)} if damage else {}))
    assert name in program.refusal("infer", model=folder, prompt="1")["message"]
