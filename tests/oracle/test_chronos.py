"""The chronos architecture and the router losses agree with a plain reference, and Chronos's own files load."""

import functools
import json
import shutil
from pathlib import Path

import chronos_reference as chronos
import program
import pytest
import reference
import test_training
import torch
from conversions import edit_config, weights_of
from mock_hub import REPO, MockHub
from safetensors.torch import load_file, save_file
from test_models import generate
from tiny_models import make_tokenizer, records, write_jsonl
from torch.nn import functional

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/chronos"
ALL_LOSSES = {key: 0.3 + 0.1 * index for index, key in enumerate(chronos.WEIGHTS.values())}
CLUSTERS = {
    "plain": {"cluster_locality_mode": "segment", "cluster_locality_window": 7},
    "old": {
        "cluster_locality_mode": "segment",
        "cluster_locality_window": 0,
        "cluster_locality_objective": "mutual_info",
        "cluster_locality_mass": "soft",
        "cluster_input_detach": False,
    },
    "halting": {"cluster_locality_window": 11, "cluster_locality_clusters": 3},
    "blocks": {
        "cluster_locality_window": 0,
        "cluster_locality_objective": "mutual_info",
        "cluster_locality_clusters": 5,
    },
    "skipping": {"cluster_locality_window": 5, "cluster_locality_mass": "soft", "cluster_input_detach": False},
}
# The tokenizer's id 0 separates documents.
ROWS = [row | {"output": row["output"].replace(". ", ".<|pad|>", 1)} for row in records(4)]
train = functools.partial(test_training.train, allow_special_tokens=True)
first_gradients = functools.partial(test_training.first_gradients, allow_special_tokens=True)


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    return functools.cache(lambda name, **changes: chronos.make_model(name, tmp_path_factory.mktemp(name), **changes))


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


def with_settings(folder, copy, settings):
    return edit_config(shutil.copytree(folder, copy), **settings)


def log_probs(model, answer):
    ids = answer["prompt_ids"] + answer["token_ids"]
    return model(ids).logits.detach().log_softmax(-1)[len(answer["prompt_ids"]) - 1 : -1]


def total_loss(model, groups, settings, start=None):
    """The loss of a step whose examples fall into these groups, and its parts."""
    everything = [pair for group in groups for pair in group]
    layers = [[layer] for layer in model.middle()] if model.layer_aware_lookahead else [range(99)]
    parts = dict.fromkeys(["task_loss", *chronos.WEIGHTS], 0)
    for group in groups:
        traces = [model(prompt + answer) for prompt, answer in group]
        for trace, (prompt, answer) in zip(traces, group, strict=True):
            own = functional.cross_entropy(trace.logits[len(prompt) - 1 : -1], torch.tensor(answer), reduction="sum")
            parts["task_loss"] += own / sum(len(answer) for _, answer in everything)
        share = sum(len(trace.ids) for trace in traces) / sum(len(p + a) for p, a in everything)
        anchors = start and [start(trace.ids) for trace in traces]
        for name, loss in chronos.router_losses(traces, model.num_experts_per_tok, settings, anchors, layers).items():
            parts[name] += share * loss
    parts = {name: part for name, part in parts.items() if torch.is_tensor(part)}
    return sum(settings.get(chronos.WEIGHTS.get(name), 1) * part for name, part in parts.items()), parts


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= 1e-4 * tensor.norm() + 1e-7, name


@pytest.mark.parametrize("name", chronos.SHAPES)
def test_prefill_and_decode(made, device, name):
    answer = generate(made(name), device, temperature=1, top_k=0, top_p=1, seed=3)
    expected = reference.picked(log_probs(chronos.Chronos(made(name)), answer), answer["token_ids"])
    assert answer["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", chronos.SHAPES)
def test_losses_and_gradients(made, rows, tmp_path, device, name):
    settings = ALL_LOSSES | CLUSTERS[name]
    folder = with_settings(made(name), tmp_path / "model", settings)
    model = chronos.Chronos(folder)
    loss, parts = total_loss(model, [reference.examples(folder, ROWS)], settings, model)
    loss.backward()
    for flags in ({"compile": "on"}, {"compile": "off", "gradient_checkpointing": True}):
        output = tmp_path / flags["compile"]
        ours = first_gradients(folder, rows, output, device, fine_tune_type="full", **flags)
        assert program.metrics(output) == pytest.approx([loss.item()], abs=1e-4)
        for part, value in parts.items():
            assert program.metrics(output, part) == pytest.approx([value.item()], abs=2e-5, rel=1e-6), part
        assert_same_gradients(ours, model.gradients())


def test_statistics_cover_fixed_groups_and_the_anchor_is_the_start(made, rows, tmp_path, device):
    pairs = reference.examples(made("plain"), ROWS)
    longest = max(len(prompt + answer) for prompt, answer in pairs)
    assert all(len(sum(pairs[i] + pairs[i + 1], [])) > longest for i in range(3))
    settings = ALL_LOSSES | CLUSTERS["plain"] | {"micro_tokens": 1}
    folder = with_settings(made("plain"), tmp_path / "model", settings)
    job = {"fine_tune_type": "full", "learning_rate": 1e-2, "lr_schedule": "constant"}
    train(folder, rows, tmp_path / "one", device, max_steps=1, **job)
    train(folder, rows, tmp_path / "two", device, max_steps=2, **job)
    loss, parts = total_loss(chronos.Chronos(tmp_path / "one"), [[p] for p in pairs], settings, chronos.Chronos(folder))
    assert program.metrics(tmp_path / "two")[1] == pytest.approx(loss.item(), abs=1e-4)
    assert program.metrics(tmp_path / "two", "router_anchor") == pytest.approx(
        [0, parts["router_anchor"].item()], abs=2e-5
    )
    assert parts["router_anchor"] > 1e-3


def random_bits(key, position):
    bits = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def test_shared_experts_stand_in_for_those_drawn_as_missing(made, rows, tmp_path, device):
    settings = dict.fromkeys(ALL_LOSSES, 0) | {"fallback_mask_prob": 0.5}
    folder = with_settings(made("old"), tmp_path / "model", settings)
    ours = first_gradients(folder, rows, tmp_path / "out", device, fine_tune_type="full")
    step_key = random_bits(functools.reduce(random_bits, b"dropout", random_bits(42, 7)), 0) % 2**32
    model = chronos.Chronos(folder)
    model.present = lambda call: [random_bits(random_bits(step_key, call), e) >> 63 for e in range(7)]
    assert 0 < sum(model.present(0)) < 7
    loss, _ = total_loss(model, [reference.examples(folder, ROWS)], settings)
    loss.backward()
    assert program.metrics(tmp_path / "out") == pytest.approx([loss.item()], abs=1e-4)
    assert_same_gradients(ours, model.gradients())


def test_bfloat16_gradients(made, rows, tmp_path, device):
    settings = ALL_LOSSES | CLUSTERS["halting"] | {"num_experts_per_tok": 7, "lambda_cluster_locality": 0}  # no ties
    folder = with_settings(made("halting"), tmp_path / "model", settings | {"halting_threshold": 1})
    ours = first_gradients(folder, rows, tmp_path / "out", device, fine_tune_type="full", dtype="bfloat16")
    models = [chronos.Chronos(folder, dtype) for dtype in (torch.float32, torch.bfloat16)]
    for model in models:
        total_loss(model, [reference.examples(folder, ROWS)], settings, model)[0].backward()
    exact, theirs = (model.gradients() for model in models)
    assert reference.relative_error(ours, exact) <= 2 * reference.relative_error(theirs, exact)


@pytest.mark.parametrize("name", ["qwen3_moe", "minimax_m2"])
def test_router_losses_of_other_mixtures(tiny, rows, tmp_path, device, name):
    settings = {key: 0.5 for key in ALL_LOSSES if key.startswith("lambda") and "lookahead" not in key}
    settings |= {"cluster_input_detach": False, "cluster_locality_window": 6}
    adapter = reference.make_adapter(tiny(name), tmp_path / "start")
    flags = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    ours = first_gradients(tiny(name), rows, tmp_path / "out", device, lora=adapter, set=flags)

    model, pairs, traces = reference.load(tiny(name), adapter=adapter), reference.examples(tiny(name), ROWS), []
    chosen = model.config.num_experts_per_tok
    biases = [buffer for key, buffer in model.named_buffers() if key.endswith("correction_bias")]
    for prompt, answer in pairs:
        traces.append(chronos.Trace(prompt + answer))
        for layer, logits in enumerate(model(torch.tensor([prompt + answer]), output_router_logits=True).router_logits):
            shares = functional.normalize(logits.sigmoid(), 1, -1) if biases else logits.softmax(-1)
            marked = chronos.marks(logits.sigmoid() + biases[layer] if biases else logits, chosen)
            traces[-1].calls.append(chronos.Call(layer, 0, shares, shares, marked))
    (0.5 * sum(chronos.router_losses(traces, chosen, settings).values())).backward()
    assert_same_gradients(ours, reference.gradients(model, pairs))


def test_any_mixture_can_get_a_lookahead_head(tiny, rows, tmp_path):
    job = {"model": tiny("qwen3_moe"), "dataset": rows, "output": tmp_path / "out", "set": ["lambda_lookahead=1"]}
    assert "lookahead_steps" in program.refusal("train", **job)["message"]
    job["set"].append("lookahead_steps=1")
    assert "--fine-tune-type full" in program.refusal("train", **job)["message"]
    program.result("train", **job, fine_tune_type="full", max_steps=30, learning_rate=3e-3, logging_steps=1)
    first, *_, last = program.metrics(job["output"], "lookahead")
    assert last < first
    assert weights_of(job["output"])["model.lookahead_router.proj.2.weight"].shape == (16, 16)
    assert reference.load(job["output"])


def test_halting_waits_for_the_warm_up_of_pretraining(made, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(row["output"] for row in records(20)))
    job = {"model": made("halting"), "dataset": tmp_path / "text.txt", "max_seq_len": 32, "batch_size": 2}
    program.result("pretrain", **job, max_steps=8, logging_steps=1, output=tmp_path / "out")
    assert [ponder > 0 for ponder in program.metrics(tmp_path / "out", "ponder")] == [False] * 2 + [True] * 6


@pytest.mark.parametrize(("size", "published"), [("30m", 29_681_605 - 1797), ("50m", 49_691_717)])
def test_shipped_configs_have_the_published_sizes(tmp_path, size, published):
    """Chronos also stores a loop controller, of 1,797 weights, where nothing loops."""
    (tmp_path / "described").mkdir()
    shutil.copy(EXAMPLES / f"{size}.json", tmp_path / "described/config.json")
    made = program.result("convert", model=tmp_path / "described", output=tmp_path / "model", random_weights=True)
    assert made["parameters"] == published


def test_an_export_of_chronos_loads(made, tmp_path, monkeypatch):
    tensors = {name: tensor.half() for name, tensor in weights_of(made("plain")).items()}
    ours = shutil.copytree(made("plain"), tmp_path / "ours")
    save_file(tensors, ours / "model.safetensors")
    export = shutil.copytree(ours, tmp_path / "export", ignore=shutil.ignore_patterns("*.safetensors"))
    (export / "model.q8_0.safetensors").touch()
    assert "fp16-safetensors" in program.refusal("infer", model=export, prompt="1")["message"]
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"model.recurrent_controller.step_sizes": torch.ones(2)}, export / "model.fp16.safetensors")
    edit_config(export, modalities=[], rope_scaling=None, dropout=0.1, vram_budget_gb=4, inference_rope_scaling=False)
    assert generate(export, "cpu")["logprobs"] == generate(ours, "cpu")["logprobs"]
    assert "does not use" not in program.run("infer", model=export, prompt="1", max_tokens=1).stderr
    hub = MockHub({file.name: file.read_bytes() for file in export.iterdir()})
    try:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        assert program.result("plan", "infer", model=REPO, prompt="1")["fits"]
        assert generate(REPO, "cpu")["logprobs"] == generate(ours, "cpu")["logprobs"]
    finally:
        hub.close()


@pytest.mark.parametrize(
    "changes",
    [
        {"modalities": ["image"]},
        {"inference_rope_scaling": True},
        {"rope_dim": 16},
        {"num_shared_experts": 64, "num_hidden_layers": 4096},
        {"rope_layout": "other"},
        {"recurrent_groups": 1},
        {"max_inference_depth": 2},
        {"dropout": 0.1},
        {"lambda_balance": -1},
        {"cluster_locality_clusters": 8, "lambda_cluster_locality": 1},
    ],
)
def test_settings_are_refused_by_name(made, rows, tmp_path, changes):
    folder = with_settings(made("halting"), tmp_path / "model", changes)
    error = program.refusal("train", model=folder, dataset=rows, output=tmp_path / "out")
    assert f"'{next(iter(changes))}'" in error["message"]


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    """A job that has room for about half of 96 MiB of experts."""
    folder = tmp_path_factory.mktemp("paged")
    make_tokenizer().save_pretrained(folder / "described")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 512, "num_experts": 32, "initializer_range": 0.05}
    (folder / "described/config.json").write_text(json.dumps(chronos.BASE | sizes))
    program.result("convert", model=folder / "described", output=folder / "model", random_weights=True)
    job = {
        "model": folder / "model",
        "device": "cpu",
        "prompt": "1 plus",
        "max_tokens": 40,
        "seed": 1,
        "ignore_eos": True,
    }
    return job | {"max_memory": program.result("plan", "infer", **job)["peak_bytes"]["cpu"] - (48 << 20)}


def test_the_lookahead_head_prefetches_and_changes_nothing(paged):
    answer = program.result("infer", **paged)
    assert answer["experts_per_token"]["prefetched"] > 0
    assert answer["logprobs"] == program.result("infer", **paged | {"max_memory": None})["logprobs"]


def test_stand_ins_change_the_output_and_say_so(paged, tiny):
    done = program.run("infer", **paged, approximate_experts=True, json=True)
    assert "changes the output" in done.stderr
    rough, exact = json.loads(done.stdout)["logprobs"], program.result("infer", **paged)["logprobs"]
    assert rough[0] == exact[0]
    assert rough != exact
    assert (
        "stand in" in program.refusal("infer", model=tiny("qwen3_moe"), prompt="1", approximate_experts=True)["message"]
    )


@pytest.mark.parametrize("manifest", [None, [1, 0, 2, 0, 1, 2, 0]])
def test_experts_are_ordered_by_cluster(made, tmp_path, manifest):
    path = tmp_path / "cluster_manifest.json"
    path.write_text(json.dumps({"expert_to_cluster": dict(enumerate(manifest or []))}))
    program.result(
        "convert", model=made("plain"), output=tmp_path / "out", expert_clusters=path if manifest else "training"
    )
    stored = (tmp_path / "out/model.safetensors").read_bytes()
    header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
    names = sorted((name for name in header if ".experts." in name), key=lambda name: header[name]["data_offsets"])
    clusters = [(manifest or [0, 0, 0, 0, 1, 1, 1])[int(name.split(".")[5])] for name in names]
    assert clusters == sorted(clusters)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights_of(made("plain")), rtol=0, atol=0)
