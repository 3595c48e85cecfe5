"""DPO, ORPO, GRPO and distillation agree with TRL in loss and gradients, over steps that move the weights."""

import json
import shutil

import program
import pytest
import reference
import torch
from safetensors.torch import load_file
from stages import preferences, reward_program
from tiny_models import records, write_jsonl
from torch.nn import functional
from transformers import PreTrainedTokenizerFast

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

STEPS = 3
RATE = 3e-3
TRL_SETTINGS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture(params=["lora", "full", "recurrent"])
def start(request, tiny, tmp_path):
    """The flags that a run starts with."""
    if request.param == "full":
        return {"model": tiny("qwen2"), "fine_tune_type": "full"}
    if request.param == "recurrent":
        folder = tiny("qwen3_5-odd")
        return {
            "model": folder,
            "lora": reference.make_adapter(folder, tmp_path / "start", target_modules="all-linear"),
        }
    return {"model": tiny("qwen3"), "lora": reference.make_adapter(tiny("qwen3"), tmp_path / "start")}


def load(start):
    return reference.load(start["model"], adapter=start.get("lora"))


def rendered(tokenizer, question):
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )


def run(stage, rows, tmp_path, **flags):
    flags |= {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "output": tmp_path / "out", "logging_steps": 1}
    flags |= {"batch_size": len(rows), "max_steps": STEPS, "no_shuffle": True, "dtype": "float32", "max_grad_norm": 0}
    program.result(stage, **flags, learning_rate=RATE, lr_schedule="constant", weight_decay=0, save_steps=1)
    return tmp_path / "out"


def assert_run_agrees(output, model, loss_of):
    """Each step starts from our own weights, and its gradient is what it adds to AdamW's first moment."""
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    before = dict.fromkeys(trained, 0)
    for step, ours in enumerate(program.metrics(output)):
        model.zero_grad()
        loss = loss_of(step)
        loss.backward()
        assert ours == pytest.approx(loss.item(), abs=1e-4)
        checkpoint = output / f"checkpoints/step_{step + 1}"
        moments = {k.removesuffix(".m"): m for k, m in load_file(checkpoint / "optimizer.safetensors").items()}
        gradients = {name: 10 * moments[name] - 9 * before[name] for name in trained}
        assert reference.relative_error(gradients, {name: p.grad for name, p in trained.items()}) < 1e-4
        before = moments
        for name, tensor in load_file(next(checkpoint.glob("*model.safetensors"))).items():
            trained[name].data.copy_(tensor)
    assert step == STEPS - 1


def preference_trainer(trainer_class, config_class, start, rows, tmp_path, **arguments):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(start["model"], pad_token="<|pad|>")
    data = datasets.Dataset.from_list([row | {"prompt": rendered(tokenizer, row["prompt"])} for row in rows])
    config = config_class(tmp_path / "trl", per_device_train_batch_size=len(rows), **TRL_SETTINGS)
    trainer = trainer_class(load(start), args=config, train_dataset=data, processing_class=tokenizer, **arguments)
    return trainer, next(iter(trainer.get_train_dataloader()))


def test_dpo(start, tmp_path, device):
    rows = preferences(4)
    output = run("dpo", rows, tmp_path, **start, device=device)
    frozen = None if "lora" in start else load(start)
    trainer, batch = preference_trainer(trl.DPOTrainer, trl.DPOConfig, start, rows, tmp_path, ref_model=frozen)
    assert_run_agrees(output, trainer.model, lambda _: trainer.compute_loss(trainer.model, batch))


def test_orpo(start, tmp_path, device):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = preferences(4)
    output = run("orpo", rows, tmp_path, **start, device=device)
    trainer, batch = preference_trainer(ORPOTrainer, ORPOConfig, start, rows, tmp_path)
    assert_run_agrees(output, trainer.model, lambda _: trainer.compute_loss(trainer.model, batch))


def test_orpo_as_chronos_has_it(start, tmp_path):
    rows = preferences(3)
    output = run("orpo", rows, tmp_path, **start, nll="answer", odds_scale=0.1)
    model = load(start)

    def loss_of(_):
        sides = [
            [{"instruction": row["prompt"], "output": row[side]} for row in rows] for side in ("chosen", "rejected")
        ]
        chosen, rejected = (
            torch.stack([-reference.mean_loss(model, [pair]) for pair in reference.examples(start["model"], side)])
            for side in sides
        )
        odds = chosen - rejected - torch.log1p(-chosen.exp()) + torch.log1p(-rejected.exp())
        return (-chosen - 0.1 * functional.logsigmoid(0.1 * odds)).mean()

    assert_run_agrees(output, model, loss_of)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({}, {}),
        (
            {"beta": 0.5, "temperature": 0.7, "loss_type": "grpo", "scale_rewards": "batch"},
            {"beta": 0.5, "temperature": 0.7, "loss_type": "grpo", "scale_rewards": "batch"},
        ),
        (
            {"beta": 0.5, "no_kl_correction": True, "loss_type": "dr_grpo", "scale_rewards": "none"},
            {"beta": 0.5, "use_bias_correction_kl": False, "loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
        ({"mask_truncated_completions": True}, {"mask_truncated_completions": True}),
    ],
)
def test_grpo(start, tmp_path, device, flags, settings):
    # With many stop tokens, samples differ in length.
    start["model"] = shutil.copytree(start["model"], tmp_path / "model")
    stops = [2, *range(20, 419, 12)]
    (start["model"] / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    log = tmp_path / "samples.jsonl"
    body = f"print(json.dumps(samples), file=open({str(log)!r}, 'a'))\n"
    body += "for s in samples: print(sum(s['completion_ids']) % 7)"
    rows = [{"prompt": row["instruction"]} for row in records(2)]
    sizes = {"num_generations": 4, "max_completion_length": 12}
    reward = reward_program(tmp_path / "reward.py", body)
    output = run("grpo", rows, tmp_path, **start, **sizes, **flags, reward=reward, device=device)

    steps = [json.loads(line) for line in log.read_text().splitlines()]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(start["model"], pad_token="<|pad|>")
    assert [sample["prompt"] for sample in steps[0][::4]] == [rendered(tokenizer, row["prompt"]) for row in rows]
    assert {sample["finished"] for sample in steps[0]} == {True, False}
    drawn = iter(steps)

    def rollout(*_):
        samples = next(drawn)
        return {key: [sample[key] for sample in samples] for key in ("prompt_ids", "completion_ids")} | {
            "logprobs": None
        }

    def reward(completion_ids, **_):
        return [sum(ids) % 7 for ids in completion_ids]

    config = trl.GRPOConfig(tmp_path / "trl", per_device_train_batch_size=8, **sizes, **settings, **TRL_SETTINGS)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(load(start), reward, config, data, processing_class=tokenizer, rollout_func=rollout)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1

    def loss_of(_):
        inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(4)])
        return trainer.compute_loss(trainer.model, inputs)

    assert_run_agrees(output, trainer.model, loss_of)


@pytest.mark.parametrize(
    "flags", [{}, {"loss_type": "jensen_shannon", "alpha": 1}, {"loss_type": "soft_cross_entropy", "temperature": 4}]
)
def test_distillation(start, tiny, tmp_path, device, flags):
    from trl.experimental.gkd import GKDTrainer

    rows = records(4)
    output = run("distill", rows, tmp_path, **start, **flags, teacher=tiny("minimax_m2"), device=device)
    model, teacher = load(start), reference.load(tiny("minimax_m2")).requires_grad_(False)
    pairs = reference.examples(start["model"], rows)
    temperature, alpha = flags.get("temperature", 2), flags.get("alpha", 0.5)

    def loss_of(_):
        own, taught = (
            torch.cat([m(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in pairs]) for m in (model, teacher)
        )
        beta = 0.5 if flags.get("loss_type") == "jensen_shannon" else 0
        soft = GKDTrainer.generalized_jsd_loss(own, taught, beta=beta, temperature=temperature)
        if flags.get("loss_type") == "soft_cross_entropy":
            soft = functional.cross_entropy(own / temperature, (taught / temperature).softmax(-1))
        return alpha * temperature**2 * soft + (1 - alpha) * reference.mean_loss(model, pairs)

    assert_run_agrees(output, model, loss_of)
