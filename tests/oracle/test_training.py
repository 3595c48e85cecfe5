"""train agrees with PEFT and transformers, whatever the planner chooses."""

import json

import program
import pytest
import reference
import torch
from safetensors.torch import load_file
from tiny_models import SHAPES, records, write_jsonl
from transformers import AutoTokenizer, get_scheduler

WEIGHTS = "adapter_model.safetensors"


def train(model, dataset, output, device, **flags):
    flags = {"batch_size": 4, "max_steps": 20, "learning_rate": 1e-3, "dtype": "float32", "no_shuffle": True, **flags}
    return program.result("train", model=model, dataset=dataset, output=output, device=device, logging_steps=1, **flags)


def first_gradients(model, dataset, output, device, **flags):
    """After one step without clipping, AdamW's first moment is a tenth of the gradient."""
    train(model, dataset, output, device, max_steps=1, max_grad_norm=0, **flags)
    moments = load_file(output / "checkpoints" / "step_1" / "optimizer.safetensors")
    return {name.removesuffix(".m"): 10 * tensor for name, tensor in moments.items() if name.endswith(".m")}


def assert_lora_run_agrees(folder, dataset, tmp_path, device, tolerance, batch_size=4, learning_rate=1e-3):
    adapter = reference.make_adapter(folder, tmp_path / "start")
    output = tmp_path / "out"
    settings = {"batch_size": batch_size, "learning_rate": learning_rate}
    train(folder, dataset, output, device, lora=adapter, warmup_steps=3, **settings)

    pairs = reference.examples(folder, records(30))
    losses, norms = reference.train(reference.load(folder, adapter=adapter), pairs, steps=20, warmup=3, **settings)
    assert program.metrics(output) == pytest.approx(losses, abs=tolerance)
    assert program.metrics(output, "grad_norm") == pytest.approx(norms, rel=10 * tolerance)

    # PEFT loads what we wrote, and gives our output.
    few = write_jsonl(tmp_path / "few.jsonl", records(3))
    ours = program.result("eval", model=folder, lora=output, dataset=few, device=device, dtype="float32")["loss"]
    theirs = reference.mean_loss(reference.load(folder, adapter=output), pairs[:3]).item()
    assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("name", SHAPES)
def test_twenty_lora_steps(tiny, dataset, tmp_path, device, name):
    assert_lora_run_agrees(tiny(name), dataset, tmp_path, device, 1e-4)


def test_twenty_lora_steps_of_the_real_model(real_model, dataset, tmp_path, device):
    assert_lora_run_agrees(real_model, dataset, tmp_path, device, 1e-3, batch_size=1, learning_rate=1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_gradients_of_all_weights(tiny, dataset, tmp_path, device, name):
    ours = first_gradients(tiny(name), dataset, tmp_path, device, fine_tune_type="full")
    theirs = reference.gradients(reference.load(tiny(name)), reference.examples(tiny(name), records(4)))
    assert ours.keys() == theirs.keys()
    for tensor in theirs:  # one by one, since large ones would hide a wrong norm or bias
        assert reference.relative_error({tensor: ours[tensor]}, {tensor: theirs[tensor]}) < 1e-4, tensor


def assert_gradients_as_close_as_peft(folder, dataset, tmp_path, device, dtype, **lora):
    adapter = reference.make_adapter(folder, tmp_path / "start", **lora)
    ours = first_gradients(folder, dataset, tmp_path / "out", device, lora=adapter, dtype=dtype)
    batch = reference.examples(folder, records(4))
    exact, theirs = (
        reference.gradients(reference.load(folder, kind, adapter), batch)
        for kind in (torch.float32, getattr(torch, dtype))
    )
    assert reference.relative_error(ours, exact) <= 2 * reference.relative_error(theirs, exact)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_half_precision_gradients(tiny, dataset, tmp_path, device, name, dtype):
    assert_gradients_as_close_as_peft(tiny(name), dataset, tmp_path, device, dtype)


def test_bfloat16_gradients_of_a_high_rank(tiny, dataset, tmp_path, device):
    assert_gradients_as_close_as_peft(tiny("qwen3"), dataset, tmp_path, device, "bfloat16", r=32)


def test_bfloat16_gradients_of_the_real_model(real_model, dataset, tmp_path, device):
    assert_gradients_as_close_as_peft(real_model, dataset, tmp_path, device, "bfloat16")


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_full_fine_tuning(tiny, dataset, tmp_path, device, name):
    settings = {"learning_rate": 1e-3, "weight_decay": 0.5}
    train(tiny(name), dataset, tmp_path, device, fine_tune_type="full", max_steps=10, **settings)
    model = reference.load(tiny(name))
    pairs = reference.examples(tiny(name), records(30))
    losses, _ = reference.train(model, pairs, steps=10, batch_size=4, **settings)
    assert program.metrics(tmp_path) == pytest.approx(losses, abs=1e-4)
    assert reference.relative_error(reference.load(tmp_path).state_dict(), model.state_dict()) < 1e-4
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_the_embedding_has_its_own_rate(tiny, dataset, tmp_path):
    train(tiny("llama"), dataset, tmp_path, "cpu", fine_tune_type="full", max_steps=2, embedding_lr=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny("llama"), tmp_path))
    assert [name for name in before if torch.equal(before[name], after[name])] == ["model.embed_tokens.weight"]


def test_a_new_adapter_starts_as_pefts_does(tiny, dataset, tmp_path):
    train(tiny("llama"), dataset, tmp_path, "cpu", max_steps=1, learning_rate=0, target_modules="q_proj,down_proj")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (16, 32, ["down_proj", "q_proj"])
    tensors = load_file(tmp_path / WEIGHTS)
    assert len(tensors) == 8
    for name, tensor in tensors.items():
        bound = tensor.shape[1] ** -0.5 if "lora_A" in name else 0
        assert (tensor.min().item(), tensor.max().item()) == pytest.approx((-bound, bound), rel=0.02)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_memory_choices_do_not_change_the_result(tiny, dataset, tmp_path, device, dropout):
    folder = tiny("qwen3")
    job = {"lora": reference.make_adapter(folder, tmp_path / "start"), "lora_dropout": dropout, "max_steps": 3}
    job["batch_size"] = 30
    plan = program.result("plan", "train", model=folder, dataset=dataset, device=device, **job)
    parts = next(iter(plan["parts"].values()))
    limit = sum(parts.values()) - parts["activations"] // 2
    variants = {
        "plain": {},
        "accumulated": {"batch_size": 10, "gradient_accumulation_steps": 3},
        "recomputed": {"gradient_checkpointing": True},
        "split": {"max_memory": limit},
        "eager": {"compile": "off"},
    }
    for name, flags in variants.items():
        train(folder, dataset, tmp_path / name, device, **{**job, **flags})
        assert program.metrics(tmp_path / name) == pytest.approx(program.metrics(tmp_path / "plain"), abs=1e-4), name
        assert reference.relative_error(*(load_file(tmp_path / run / WEIGHTS) for run in (name, "plain"))) < 1e-4, name

    def micro_tokens(run):
        return json.loads((tmp_path / run / "checkpoints/step_3/state.json").read_text())["plan"]["micro_tokens"]

    assert micro_tokens("split") < micro_tokens("plain")
    without_dropout = program.result("eval", model=folder, lora=job["lora"], dataset=dataset, device=device)["loss"]
    assert (abs(program.metrics(tmp_path / "plain")[0] - without_dropout) > 1e-4) == (dropout > 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "flags", "arguments"),
    [
        ("constant", "constant_with_warmup", {}, {}),
        ("linear", "linear", {}, {}),
        ("cosine", "cosine_with_min_lr", {"min_lr": 1e-4}, {"min_lr": 1e-4}),
        ("cosine_with_restarts", "cosine_with_restarts", {"lr_cycles": 3}, {"num_cycles": 3}),
        ("polynomial", "polynomial", {"lr_power": 2}, {"power": 2}),
        ("wsd", "warmup_stable_decay", {}, {"num_decay_steps": 5, "decay_type": "linear"}),
    ],
)
def test_schedules(tiny, dataset, tmp_path, ours, theirs, flags, arguments):
    train(tiny("llama-odd"), dataset, tmp_path, "cpu", lr_schedule=ours, warmup_steps=4, **flags)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    schedule = get_scheduler(theirs, optimizer, 4, 20, arguments)
    rates = []
    for _ in range(20):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert program.metrics(tmp_path, "learning_rate") == pytest.approx(rates, rel=1e-9)


def test_epochs_count_the_last_partial_step_and_end_with_an_evaluation(tiny, dataset, tmp_path, device):
    flags = {"max_steps": None, "no_shuffle": False, "epochs": 2, "eval_dataset": dataset, "eval_steps": 7}
    result = train(tiny("qwen2"), dataset, tmp_path, device, save_steps=3, **flags)
    assert result["steps"] == 16
    assert result["tokens"] == 2 * sum(len(p + a) for p, a in reference.examples(tiny("qwen2"), records(30)))
    losses = program.metrics(tmp_path, "eval_loss")
    assert len(losses) == 3
    assert losses == sorted(losses, reverse=True)
    final = program.result("eval", model=tiny("qwen2"), lora=tmp_path, dataset=dataset, device=device)["loss"]
    assert losses[-1] == pytest.approx(final, abs=1e-5)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step_12", "step_15", "step_16"}
    assert "<svg" in (tmp_path / "report.html").read_text()
