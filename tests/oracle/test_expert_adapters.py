"""LoRA on the families with experts agrees with PEFT: attention, routers and experts."""

import json

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from safetensors.torch import load_file, save_file
from served import complete
from test_models import assert_agrees, generate
from test_serve_results import serve
from test_training import WEIGHTS, assert_gradients_as_close_as_peft, first_gradients, train
from tiny_models import EXPERT_SHAPES, records

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
MLPS = [f"{mlp}.{name}_proj" for mlp in ("mlp", "shared_experts") for name in ("gate", "up", "down")]
EVERYTHING = {
    "r": 3,
    "target_modules": ATTENTION + MLPS,
    "target_parameters": ["mlp.gate.weight", "router.weight", "experts.gate_up_proj", "experts.down_proj"],
}
pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")


@pytest.mark.parametrize("name", EXPERT_SHAPES)
def test_gradients_and_output(tiny, dataset, tmp_path, device, name):
    adapter = reference.make_adapter(tiny(name), tmp_path / "start", **EVERYTHING)
    model = reference.load(tiny(name), adapter=adapter)
    assert_agrees(generate(tiny(name), device, lora=adapter), model, 1e-4)
    theirs = reference.gradients(model, reference.examples(tiny(name), records(4)))
    for recompute in (False, True):
        output = tmp_path / str(recompute)
        ours = first_gradients(tiny(name), dataset, output, device, lora=adapter, gradient_checkpointing=recompute)
        assert ours.keys() == theirs.keys()
        for tensor in theirs:
            assert reference.relative_error({tensor: ours[tensor]}, {tensor: theirs[tensor]}) < 1e-4, tensor


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3"])
def test_bfloat16_gradients(tiny, dataset, tmp_path, device, name):
    assert_gradients_as_close_as_peft(tiny(name), dataset, tmp_path, device, "bfloat16", **EVERYTHING)


@pytest.mark.parametrize(
    ("name", "targets", "modules"),
    [
        ("qwen3_moe", None, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("glm_moe_dsa", None, "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj gate_proj up_proj down_proj"),
        ("minimax_m2", "all-linear", "q_proj k_proj v_proj o_proj gate base_layer experts"),
        ("granitemoe", "all-linear", "q_proj k_proj v_proj o_proj router base_layer experts"),
        (
            "qwen3_next",
            "all-linear",
            "q_proj k_proj v_proj o_proj in_proj_qkvz in_proj_ba out_proj gate_proj up_proj down_proj "
            "shared_expert_gate gate base_layer experts",
        ),
        ("minimax_m2", "gate_up_proj", "experts"),
        ("deepseek_v3", "gate,kv_b_proj,experts", "gate kv_b_proj base_layer experts"),
        ("deepseek_v3", "down_proj", "down_proj experts"),
    ],
)
def test_peft_loads_what_we_train(tiny, dataset, tmp_path, device, name, targets, modules):
    train(tiny(name), dataset, tmp_path, device, target_modules=targets, max_steps=3, lora_r=4, learning_rate=1e-2)
    tensors = load_file(tmp_path / WEIGHTS)
    assert {key.split(".")[-3] for key in tensors} == set(modules.split())
    assert all(tensor.any() for tensor in tensors.values())
    assert_agrees(generate(tiny(name), device, lora=tmp_path), reference.load(tiny(name), adapter=tmp_path), 1e-4)


def test_a_resumed_run_equals_an_unbroken_one(tiny, dataset, tmp_path):
    flags = {"target_modules": "all-linear", "lr_schedule": "constant", "lora_r": 5}
    train(tiny("glm_moe_dsa"), dataset, tmp_path / "whole", "cpu", max_steps=4, **flags)
    train(tiny("glm_moe_dsa"), dataset, tmp_path / "broken", "cpu", max_steps=2, **flags)
    train(tiny("glm_moe_dsa"), dataset, tmp_path / "broken", "cpu", max_steps=4, resume=True, **flags)
    assert (tmp_path / "broken" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


def adapter_for_each_expert(model, folder, names):
    """As PEFT saved them before transformers fused the experts."""
    torch.manual_seed(2)
    tensors = {}
    for key, weight in weights_of(model).items():
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] in names:
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.1 * torch.randn(3, weight.shape[1])
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 3)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "names"),
    [("minimax_m2", ["q_proj", "gate", "w1", "w2", "w3"]), ("deepseek_v3", ["gate_proj", "up_proj", "down_proj"])],
)
def test_adapters_with_tensors_for_each_expert(tiny, tmp_path, name, names):
    adapter = adapter_for_each_expert(tiny(name), tmp_path / "old", names)
    answer = generate(tiny(name), "cpu", lora=adapter)
    assert_agrees(answer, reference.load(tiny(name), adapter=adapter), 1e-4)
    program.result("convert", lora=adapter, output=tmp_path / "new", format="peft")
    assert_agrees(answer, reference.load(tiny(name), adapter=tmp_path / "new"), 1e-4)
    assert generate(tiny(name), "cpu", lora=tmp_path / "new")["logprobs"] == answer["logprobs"]

    tensors = {key: value for key, value in load_file(adapter / WEIGHTS).items() if ".experts.3." not in key}
    save_file(tensors, adapter / WEIGHTS)
    assert "adapted alike" in program.refusal("infer", model=tiny(name), lora=adapter, prompt="1")["message"]


@pytest.mark.parametrize("name", ["minimax_m2", "glm_moe_dsa"])
def test_fuse(tiny, tmp_path, name):
    adapter = reference.make_adapter(tiny(name), tmp_path / "adapter", **EVERYTHING)
    program.result("fuse", model=tiny(name), lora=adapter, output=tmp_path / "fused")
    expected = logits_of(reference.load(tiny(name), adapter=adapter))
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "fused")), expected, rtol=0, atol=1e-4)
    error = program.refusal("convert", lora=adapter, output=tmp_path / "mlx", format="mlx-adapter")
    assert "routed experts" in error["message"]


def test_adapters_chosen_by_requests(tiny, tmp_path, device):
    model = tiny("glm_moe_dsa")
    modules = [*ATTENTION, *MLPS, "wq_b", "wk", "weights_proj"]
    plain = reference.make_adapter(model, tmp_path / "plain", target_modules=modules, target_parameters=["gate.weight"])
    routed = reference.make_adapter(model, tmp_path / "routed", **EVERYTHING)
    expected = generate(model, device, lora=plain)
    assert_agrees(expected, reference.load(model, adapter=plain), 1e-4)
    with serve(tmp_path, model, device, "--lora", f"plain={plain}", "--lora", f"routed={routed}") as server:
        answer = complete(server, expected["prompt_ids"], 24, model="plain")
        assert answer.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)
        refused = server.post("/v1/completions", {"model": "routed", "prompt": "1"})
        assert "routed experts" in refused.json["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"target_modules": "experts", "lora_dropout": 0.1}, "--lora-dropout"),
        ({"target_modules": "kv_b_proj", "lora_dropout": 0.1}, "--lora-dropout"),
        ({"target_modules": "up_proj"}, "gate_proj"),
        ({"target_modules": "wq_b"}, "indexer"),
    ],
)
def test_refusals(tiny, dataset, tmp_path, flags, named):
    assert (
        named
        in program.refusal("train", model=tiny("glm_moe_dsa"), dataset=dataset, output=tmp_path, **flags)["message"]
    )
