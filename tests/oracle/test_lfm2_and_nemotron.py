"""LFM2 and Nemotron-H agree with transformers and PEFT, and get all that other families have."""

import json
import os

import family_checks
import large_models
import program
import pytest
import reference
import stages
import test_state_serving as serving
import torch
from family_checks import loss_of, reference_loss
from safetensors.torch import load_file
from served import complete
from test_models import assert_agrees, assert_as_close_as_transformers, generate
from test_offload import WIDE, budget_for
from test_ranks_training import assert_same_run
from test_training import WEIGHTS, assert_gradients_as_close_as_peft, first_gradients
from tiny_models import CONVOLUTION_SHAPES, make_model, make_tokenizer, records
from transformers import AutoConfig, AutoModelForCausalLM

long = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="other families show it; ./run test --long")

FAMILIES = ["lfm2", "lfm2_moe", "nemotron_h"]
# PEFT refuses an adapter on Mamba's out_proj.
PROJECTIONS = {
    "lfm2": ["q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"],
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "up_proj", "down_proj"],
}
EVERYTHING = {
    "lfm2": {"target_modules": "all-linear"},
    "lfm2_moe": {
        "target_modules": ["q_proj", "in_proj", "out_proj"],
        "target_parameters": ["gate.weight", "experts.gate_up_proj", "experts.down_proj"],
    },
    "nemotron_h": {
        "target_modules": PROJECTIONS["nemotron_h"],
        "target_parameters": ["gate.weight", "experts.up_proj", "experts.down_proj"],
    },
}

# LFM2.5-1.2B and Nemotron-3-Nano-30B-A3B, where they differ from the defaults of transformers.
PUBLISHED = {
    "lfm2": {
        "hidden_size": 2048,
        "vocab_size": 65536,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "nemotron_h": {
        "hidden_size": 2688,
        "vocab_size": 131072,
        "hybrid_override_pattern": 5 * "MEMEM*E" + "MEMEMEM*EMEMEMEME",
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}


@pytest.mark.parametrize("name", CONVOLUTION_SHAPES)
def test_prefill_cached_decoding_and_packed_records(tiny, device, dataset, name):
    model = reference.load(tiny(name))
    assert_agrees(generate(tiny(name), device), model, 1e-4)
    assert_agrees(generate(tiny(name), device, prompt="W", max_tokens=6), model, 1e-4)  # shorter than the convolution
    assert loss_of(tiny(name), dataset, device) == reference_loss(model, tiny(name))


@pytest.mark.parametrize("name", ["lfm2-odd", "nemotron_h-odd", "nemotron_h-wide"])
def test_gradients_of_all_weights(tiny, dataset, tmp_path, device, name):
    """Each tensor alone, but for the routed experts, which full fine-tuning compares."""
    ours = first_gradients(tiny(name), dataset, tmp_path, device, fine_tune_type="full")
    theirs = reference.gradients(reference.load(tiny(name)), reference.examples(tiny(name), records(4)))
    for key in (key for key in theirs if ".experts." not in key):
        own = ours[key.replace("model.embeddings.", "model.embed_tokens.")]
        assert reference.relative_error({key: own}, {key: theirs[key]}) < 1e-4, key


@pytest.mark.parametrize("name", ["lfm2_moe", "nemotron_h"])
def test_full_fine_tuning_resumes_and_transformers_loads_it(tiny, dataset, tmp_path, device, name):
    family_checks.check_full_fine_tuning(tiny(name), dataset, tmp_path, device)


@pytest.mark.parametrize("name", FAMILIES)
def test_peft_loads_the_default_adapter(tiny, dataset, tmp_path, device, name):
    family_checks.check_peft_loads_our_adapter(tiny(name), dataset, tmp_path, device)
    adapted = {key.split(".")[-3] for key in load_file(tmp_path / WEIGHTS)}
    assert adapted == set(PROJECTIONS[name.removesuffix("_moe")])


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_on_everything_trains_and_fuses(tiny, dataset, tmp_path, device, name):
    adapter = reference.make_adapter(tiny(name), tmp_path / "start", **EVERYTHING[name])
    family_checks.check_adapter_gradients(
        tiny(name), adapter, dataset, tmp_path / "out", device, gradient_checkpointing=True
    )
    family_checks.check_fusing(tiny(name), adapter, tmp_path / "fused")


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=long)])
@pytest.mark.parametrize("name", [pytest.param("lfm2", marks=long), "nemotron_h-wide"])
def test_half_precision(tiny, dataset, tmp_path, device, name, dtype):
    assert_as_close_as_transformers(tiny(name), device, dtype)
    targets = PROJECTIONS[name.removesuffix("-wide")]
    assert_gradients_as_close_as_peft(tiny(name), dataset, tmp_path, device, dtype, target_modules=targets)


@pytest.mark.parametrize("name", ["lfm2", "nemotron_h"])
def test_states_come_from_each_tier_of_the_prefix_cache(tiny, tmp_path, device, name):
    serving.test_from_each_tier_as_transformers(tiny(name), tmp_path, device)


@long
def test_in_a_batch_and_after_preemption_on_ranks(tiny, tmp_path, request):
    serving.test_in_a_batch_and_after_preemption(tiny("nemotron_h"), tmp_path, 2, request)


@pytest.mark.parametrize("family", PUBLISHED)
def test_plan_counts_the_weights_of_the_published_models(tmp_path, family):
    settings = PUBLISHED[family] | {"num_attention_heads": 32, "dtype": "bfloat16"}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    folder = large_models.write_config(tmp_path / "model", settings | {"model_type": family})
    make_tokenizer().save_pretrained(folder)
    flags = {"random_weights": True, "offload": "off", "device": "cpu", "max_memory": "100GiB"}
    planned = json.loads(program.run("plan", "infer", model=folder, json=True, **flags).stdout)
    assert planned["parts"]["cpu"]["weights"] == pytest.approx(2 * model.num_parameters(), rel=0.02)


@long
@pytest.mark.parametrize("name", ["lfm2", "nemotron_h"])
def test_serving_an_adapter_beside_its_base(tiny, tmp_path, device, name):
    model, ids = tiny(name), serving.PROMPTS[0]
    adapter = reference.make_adapter(model, tmp_path / "adapter", target_modules=PROJECTIONS[name], lora_alpha=100)
    with serving.serve(tmp_path, model, "--lora", f"tuned={adapter}", device=device) as server:
        plain, tuned = (complete(server, ids, 8, model=own) for own in (model.name, "tuned"))
    serving.assert_greedy(plain, reference.load(model), ids)
    serving.assert_greedy(tuned, reference.load(model, adapter=adapter), ids)


@long
@pytest.mark.parametrize("stage", ["pretrain", "dpo", "orpo", "distill"])
@pytest.mark.parametrize("name", ["lfm2_moe", "nemotron_h"])
def test_other_stages_alone_and_on_ranks(tiny, tmp_path, processes, name, stage):
    job = stages.job_for(stage, tiny(name), tmp_path, teacher=tiny("lfm2"))
    job |= {"batch_size": 5, "max_steps": 3, "dtype": "float32", "device": "cpu", "threads": 1}
    program.result(stage, **job, output=tmp_path / "two", ranks=2)
    program.result(stage, **job, output=tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one")


@long
@pytest.mark.parametrize("name", ["lfm2", "nemotron_h"])
def test_grpo_samples_from_the_model_that_it_trains(tiny, tmp_path, device, name):
    serving.test_grpo_samples_from_the_recurrent_model_that_it_trains(lambda _: tiny(name), tmp_path, device)


@long
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("lfm2", {"num_hidden_layers": 12, "layer_types": 4 * ["conv", "conv", "full_attention"]}),
        ("nemotron_h", {"hybrid_override_pattern": 4 * "ME*M-", "moe_intermediate_size": 1024}),
    ],
)
def test_offloading(device, tmp_path, name, layers):
    folder = make_model(name, tmp_path / "model", torch.bfloat16, **WIDE, **layers)
    job = {"model": folder, "device": device, "prompt": "What is 12 plus 30?", "dtype": "float32"}
    job |= {"max_tokens": 4, "temperature": 0}
    done = program.run("infer", **job, max_memory=budget_for(["infer"], job, device), json=True)
    assert "ffloaded" in done.stderr
    assert json.loads(done.stdout)["logprobs"] == pytest.approx(program.result("infer", **job)["logprobs"], abs=1e-4)
