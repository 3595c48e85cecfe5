"""Adapters that change the embedding, the head or whole weights, and the rows of tokens that were never trained."""

import json
import shutil
import warnings

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from serving import Server
from stages import job_for
from tiny_models import records, write_jsonl
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNTIED, TIED = "llama", "qwen2"
OPEN, CLOSE, RESIZED = 1, 2, 425
TABLES = ["embed_tokens", "lm_head"]
LORA_ON_TABLES = {"target_modules": ["q_proj", *TABLES]}
KINDS = {
    "saved": (UNTIED, {"modules_to_save": [*TABLES, "norm", "input_layernorm", "o_proj"]}),
    "saved-head-unties": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved-stays-tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": (UNTIED, {"resize": True}),
    "resized-tied-saved": (TIED, {"resize": True, "modules_to_save": ["embed_tokens"]}),
    "resized-tied-rows": (TIED, {"resize": True, "trainable_token_indices": [420, CLOSE, OPEN, 421]}),
    "grown-tied-rows": (TIED, {"resize": True, "tables": False, "trainable_token_indices": [*range(417, RESIZED)]}),
    "rows-under-lora": (TIED, {"trainable_token_indices": [CLOSE, 30], "target_modules": ["q_proj", "lm_head"]}),
    "rows": (UNTIED, {"trainable_token_indices": {"embed_tokens": [OPEN, 20], "lm_head": [CLOSE, 3, 4, 30]}}),
    "lora": (UNTIED, LORA_ON_TABLES),
    "lora-unties": (TIED, LORA_ON_TABLES),
    "lora-stays-tied": (TIED, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
}


def load_base(model, resize):
    base = reference.load(model)
    if resize:
        base.resize_token_embeddings(RESIZED, mean_resizing=False)
    return base


def adapter_by_peft(model, output, resize=False, tables="auto", **settings):
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"], **settings})
    adapted = get_peft_model(load_base(model, resize), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.03 * torch.randn_like(parameter))
    adapted.save_pretrained(output, save_embedding_layers=tables)
    return output


def load_in_peft(model, adapter, resize=False):
    return PeftModel.from_pretrained(load_base(model, resize), adapter, is_trainable=True).eval()


def assert_infer_agrees(expected, **flags):
    ours = program.result("infer", **flags, chat=True, prompt="What is 2 plus 3?", max_tokens=6, temperature=0)
    theirs = reference.log_probs(expected, ours["prompt_ids"], ours["token_ids"])
    assert ours["logprobs"] == pytest.approx(reference.picked(theirs, ours["token_ids"]).tolist(), abs=1e-4)


def train(model, dataset, output, **flags):
    flags = {"batch_size": 4, "max_steps": 3, "learning_rate": 1e-2, "warmup_steps": 0, "no_shuffle": True} | flags
    return program.run("train", model=model, dataset=dataset, output=output, logging_steps=1, **flags)


@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_trains_converts_and_fuses_as_in_peft(tiny, dataset, tmp_path, device, kind):
    name, settings = KINDS[kind]
    model, resize = tiny(name), settings.get("resize", False)
    adapter = adapter_by_peft(model, tmp_path / "adapter", **settings)
    theirs = load_in_peft(model, adapter, resize)
    assert_infer_agrees(theirs, model=model, lora=adapter, device=device)

    program.result("fuse", model=model, lora=adapter, output=tmp_path / "fused")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "fused")), logits_of(theirs), rtol=0, atol=1e-4)
    assert ("lm_head.weight" not in weights_of(tmp_path / "fused")) == kind.endswith(("stays-tied", "tied-rows"))
    program.result("convert", lora=adapter, format="peft", output=tmp_path / "copy")
    assert torch.equal(logits_of(load_in_peft(model, tmp_path / "copy", resize)), logits_of(theirs))

    done = train(model, dataset, tmp_path / "out", lora=adapter, device=device, learning_rate=1e-3)
    assert done.returncode == 0, done.stderr
    continued = load_in_peft(model, tmp_path / "out", resize)
    assert_infer_agrees(continued, model=model, lora=tmp_path / "out", device=device)
    if kind == "lora-stays-tied":
        return  # see the next test
    losses, norms = reference.train(theirs, reference.examples(model, records(30)), 3, 4, 1e-3)
    assert program.metrics(tmp_path / "out") == pytest.approx(losses, abs=1e-4)
    assert program.metrics(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(logits_of(continued), logits_of(theirs), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", ["rows", "lora"])
def test_gradients_in_bfloat16_are_as_close_as_pefts(tiny, dataset, tmp_path, device, kind):
    model, batch = tiny(UNTIED), reference.examples(tiny(UNTIED), records(4))
    adapter = adapter_by_peft(model, tmp_path / "adapter", **KINDS[kind][1])
    train(model, dataset, tmp_path / "out", lora=adapter, device=device, dtype="bfloat16", max_steps=1, max_grad_norm=0)
    moments = load_file(tmp_path / "out/checkpoints/step_1/optimizer.safetensors")
    exact, theirs = (
        reference.gradients(reference.load(model, own, adapter), batch) for own in (torch.float32, torch.bfloat16)
    )
    ours = {name: 10 * moments[name + ".m"] for name in exact}
    assert reference.relative_error(ours, exact) <= 2 * reference.relative_error(theirs, exact)


def test_tied_lora_gets_the_gradient_of_both_tables(tiny, dataset, tmp_path, device):
    """PEFT keeps two parameters on the same memory, and so steps twice. Its two gradients add up to ours."""
    model, settings = tiny(TIED), KINDS["lora-stays-tied"][1]
    adapter = adapter_by_peft(model, tmp_path / "adapter", **settings)
    train(model, dataset, tmp_path / "out", lora=adapter, device=device, max_steps=1, max_grad_norm=0)
    moments = load_file(tmp_path / "out/checkpoints/step_1/optimizer.safetensors")
    theirs = reference.gradients(load_in_peft(model, adapter), reference.examples(model, records(4)))
    for own, of_head in ("AB", "BA"):
        name = f"base_model.model.model.embed_tokens.lora_embedding_{own}"
        both = theirs[name] + theirs[f"base_model.model.lm_head.lora_{of_head}.weight"].T
        assert reference.relative_error({name: 10 * moments[name + ".m"]}, {name: both}) < 1e-4


def test_the_gradient_passes_through_dropout_before_the_head(tiny, dataset, tmp_path, device):
    """With the same draws, a small step along the gradient changes the loss by the gradient's squared length."""
    adapter = adapter_by_peft(tiny(UNTIED), tmp_path / "adapter", **LORA_ON_TABLES, lora_alpha=64)
    job = {"max_steps": 1, "max_grad_norm": 0, "device": device, "lora": adapter, "overwrite": True}

    def loss(dropout=0.5):
        train(tiny(UNTIED), dataset, tmp_path / "out", **job, lora_dropout=dropout)
        return program.metrics(tmp_path / "out")[0]

    assert abs(loss(0) - loss()) > 1e-3
    name = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
    gradient = 10 * load_file(tmp_path / "out/checkpoints/step_1/optimizer.safetensors")[name + ".m"]
    weights, step = load_file(adapter / "adapter_model.safetensors"), 2e-3 / gradient.norm().item()
    losses = []
    for sign in (1, -1):
        save_file(weights | {name: weights[name] + sign * step * gradient}, adapter / "adapter_model.safetensors")
        losses.append(loss())
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(gradient.square().sum().item(), rel=0.02)


def test_each_is_served_beside_the_base_and_read_again_when_it_changes(tiny, tmp_path, device):
    model, ids = tiny(TIED), [OPEN, *range(20, 100), CLOSE]
    kinds = {"plain": {}, "head": KINDS["saved-head-unties"][1], "rows": KINDS["resized-tied-rows"][1]}
    flags = [f"--lora={name}={adapter_by_peft(model, tmp_path / name, **own)}" for name, own in kinds.items()]

    def assert_agrees(name, expected, prompt=ids):
        body = {"model": name, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1}
        [ours] = server.post("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]
        assert ours == pytest.approx(logits_of(expected, prompt)[-1].log_softmax(-1).max().item(), abs=1e-4)

    with Server(tmp_path, "--model", model, "--device", device, "--max-context", 256, *flags) as server:
        assert_agrees(model.name, reference.load(model))
        for name, own in kinds.items():
            assert_agrees(name, load_in_peft(model, tmp_path / name, own.get("resize", False)))
        assert len(server.worker_pids()) == 3
        assert_agrees("rows", load_in_peft(model, tmp_path / "rows", True), [*ids, 421])
        assert server.post("/v1/completions", {"model": "plain", "prompt": [421]}).status == 400
        adapter_by_peft(model, tmp_path / "head", **KINDS["lora-unties"][1])
        assert_agrees("head", load_in_peft(model, tmp_path / "head"))


def test_a_split_model_takes_one(tiny, tmp_path, processes):
    adapter = adapter_by_peft(tiny(TIED), tmp_path / "adapter", **KINDS["resized-tied-rows"][1])
    assert_infer_agrees(load_in_peft(tiny(TIED), adapter, True), model=tiny(TIED), lora=adapter, device="cpu", ranks=2)
    ask = {"prompt": "What is 2 plus 3?", "max_tokens": 4, "temperature": 0}
    expected = program.result("infer", model=tiny(TIED), lora=adapter, device="cpu", **ask)["logprobs"]
    with Server(tmp_path, "--model", tiny(TIED), "--lora", adapter, "--device", "cpu", "--ranks", 2) as server:
        [choice] = server.post("/v1/completions", {"model": "adapter", "logprobs": 0, **ask}).json["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "dropped", "named"),
    [
        ("saved", "model.norm.weight", "lacks the tensor model.norm.weight"),
        ("resized", "lm_head.weight", "lacks the resized lm_head.weight"),
        ("rows", "lm_head.token_adapter.trainable_tokens_delta", "lacks the tensor"),
    ],
)
def test_an_incomplete_one_is_refused(tiny, tmp_path, kind, dropped, named):
    file = adapter_by_peft(tiny(UNTIED), tmp_path, **KINDS[kind][1]) / "adapter_model.safetensors"
    save_file({name: t for name, t in load_file(file).items() if name != "base_model.model." + dropped}, file)
    assert named in program.refusal("infer", model=tiny(UNTIED), lora=tmp_path, prompt="1")["message"]


def test_new_tokens_need_rows_in_both_tables(tiny, tmp_path):
    adapter_by_peft(tiny(UNTIED), tmp_path, **KINDS["grown-tied-rows"][1])
    assert (
        "lacks the resized lm_head"
        in program.refusal("infer", model=tiny(UNTIED), lora=tmp_path, prompt="1")["message"]
    )


def untrained(model, folder, how="twins"):
    """A copy in which pretraining never saw the template's two tokens."""
    shutil.copytree(model, folder)
    weights, unused = weights_of(folder), [OPEN, CLOSE, *range(400, 419)]
    torch.manual_seed(2)
    for table in (weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight") if name in weights):
        start = {"twins": table[400].clone(), "zeros": 0, "mean": table.mean(0)}[how]
        table[unused] = start + 1e-3 * torch.randn_like(table[unused])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def token_rows(adapter):
    return json.loads((adapter / "adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize(
    ("name", "how", "flags"),
    [(UNTIED, "twins", {}), ("qwen3", "mean", {}), (UNTIED, "zeros", {"quantize": "affine8", "dtype": "bfloat16"})],
)
def test_a_model_learns_to_stop_at_a_mark_that_it_never_saw(tiny, tmp_path, device, name, how, flags):
    model, out = untrained(tiny(name), tmp_path / "model", how), tmp_path / "out"
    words = {"red": "rot", "blue": "blau", "dog": "Hund", "cat": "Katze"}
    data = write_jsonl(tmp_path / "words.jsonl", [{"instruction": a, "output": b} for a, b in words.items()])
    said = train(model, data, out, max_steps=100, device=device, **flags).stderr
    assert "<|open|>, <|close|> were never trained" in said
    assert token_rows(out) == ([OPEN, CLOSE] if name != UNTIED else dict.fromkeys(TABLES, [OPEN, CLOSE]))
    answer = program.result("infer", model=model, lora=out, chat=True, prompt="dog", temperature=0, device=device)
    assert (answer["text"], answer["finish_reason"]) == ("Hund", "stop")
    assert answer["logprobs"][-1] > -0.1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        theirs = load_in_peft(model, out)
        AutoTokenizer.from_pretrained(out)
    assert_infer_agrees(theirs, model=model, lora=out, device=device, quantize="none")


def test_trained_rows_are_left_alone_and_untrained_ones_are_seen_through_quantization(tiny, dataset, tmp_path):
    for name, model, expected in [
        ("trained", tiny("qwen3"), None),
        ("untrained", untrained(tiny("qwen3"), tmp_path / "model"), [OPEN, CLOSE]),
    ]:
        program.result("convert", model=model, quantize="affine4", output=tmp_path / name)
        train(tmp_path / name, dataset, tmp_path / f"{name}-run", max_steps=1)
        assert token_rows(tmp_path / f"{name}-run") == expected


def test_a_chat_model_gets_only_the_rows_that_it_must_write(tiny, dataset, tmp_path):
    model = shutil.copytree(tiny(UNTIED), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool_call>", "<tool_response>"])
    tokenizer.chat_template += "{# <tool_call> <tool_response> #}"
    tokenizer.save_pretrained(model)
    call, response = tokenizer.convert_tokens_to_ids(["<tool_call>", "<tool_response>"])
    weights = weights_of(model)
    weights["lm_head.weight"][[OPEN, call, response]] = weights["lm_head.weight"][418].clone()
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    train(model, dataset, tmp_path / "out", max_steps=1)
    assert token_rows(tmp_path / "out") == dict.fromkeys(TABLES, [call])


def test_the_real_models_rows_are_trained(real_model, dataset):
    done = program.run("plan", "train", model=real_model, dataset=dataset)
    assert (done.returncode, "never trained" in done.stderr) == (0, False)


@pytest.mark.parametrize("stage", ["train", "dpo", "orpo", "distill", "grpo"])
def test_every_stage_trains_the_rows_and_resumes(tiny, tmp_path, device, stage):
    model = untrained(tiny(UNTIED), tmp_path / "model")
    job = job_for(stage, model, tmp_path, tiny(UNTIED)) | {
        "device": device,
        "max_steps": 4,
        "save_steps": 2,
        "warmup_steps": 0,
    }
    program.result(stage, **job, output=tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "parts", ignore=shutil.ignore_patterns("step_4"))
    (tmp_path / "parts/adapter_model.safetensors").unlink()
    assert "step_2" in program.run(stage, **job, output=tmp_path / "parts", resume=True).stderr
    whole, parts = (load_file(tmp_path / run / "adapter_model.safetensors") for run in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0 if device == "cpu" else 1e-3)
    rows = whole["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"]
    assert (rows - weights_of(model)["model.embed_tokens.weight"][[OPEN, CLOSE]]).abs().max() > 5e-4


def test_ranks_train_the_rows_as_one_process_does(tiny, dataset, tmp_path, processes):
    model = untrained(tiny(TIED), tmp_path / "model")
    for output, ranks in (("one", None), ("two", 2)):
        train(model, dataset, tmp_path / output, device="cpu", threads=1, ranks=ranks, learning_rate=1e-3)
    assert token_rows(tmp_path / "two") == [OPEN, CLOSE]
    assert program.metrics(tmp_path / "two") == pytest.approx(program.metrics(tmp_path / "one"), rel=1e-4)


def test_a_run_that_began_without_the_rows_resumes_without_them(tiny, dataset, tmp_path):
    """As a checkpoint of the first release does. Here the row is cleared after the run has begun."""
    model, out = shutil.copytree(tiny(UNTIED), tmp_path / "model"), tmp_path / "out"
    job = {"lr_schedule": "constant", "device": "cpu"}
    train(model, dataset, out, max_steps=2, **job)
    weights = weights_of(model)
    weights["lm_head.weight"][CLOSE] = 0
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert train(model, dataset, out, max_steps=4, resume=True, **job).returncode == 0
    assert (len(program.metrics(out)), token_rows(out)) == (4, None)
    train(model, dataset, out, max_steps=1, overwrite=True, **job)
    assert token_rows(out) == dict.fromkeys(TABLES, [CLOSE])
