"""Every stage checks its ids, keeps to its plan, and resumes to the result of an unbroken run."""

import json
import random
import shutil
import subprocess
import time

import program
import pytest
import torch
from conversions import edit_config
from stages import STAGES, job_for, preferences
from tiny_models import write_jsonl


@pytest.fixture(scope="session")
def wide_tokenizer(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("tokenizer"), random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(3000)]
    (folder / "text.txt").write_text(" ".join(words * 2))
    assert (
        program.result("tokenizer", "train", dataset=folder, output=folder / "made", vocab_size=6400)["vocab_size"]
        == 6400
    )
    return folder / "made"


@pytest.mark.parametrize("stage", STAGES)
def test_a_tokenizer_past_the_vocabulary_is_refused_with_the_ranges(wide_tokenizer, tmp_path, stage):
    model = shutil.copytree(wide_tokenizer, tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "chronos", "vocab_size": 64, "hidden_size": 512}))
    job = job_for(stage, model, tmp_path)
    message = program.refusal(stage, **job, random_weights=True, output=tmp_path / "out")["message"]
    assert "ids from 0 to 6399" in message
    assert "takes 0 to 63" in message


def test_a_teacher_with_another_vocabulary_is_refused(tiny, wide_tokenizer, tmp_path):
    job = job_for("distill", tiny("llama"), tmp_path) | {"output": tmp_path / "out"}
    assert "of 500 tokens" in program.refusal("distill", **job | {"teacher": tiny("qwen3", vocab_size=500)})["message"]
    other = shutil.copytree(tiny("qwen3"), tmp_path / "other")
    shutil.copytree(wide_tokenizer, other, dirs_exist_ok=True)
    assert "another vocabulary" in program.refusal("distill", **job | {"teacher": other})["message"]


def killed_after(steps, line):
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        for said in process.stderr:
            steps -= said.startswith("step ")
            if steps == 0:
                time.sleep(0.002)
                process.kill()
                break


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_resumes_after_a_kill(tiny, tmp_path, device, stage):
    job = job_for(stage, tiny("qwen3_moe"), tmp_path, tiny("llama"))
    job |= {"device": device, "max_steps": 30, "save_steps": 2, "eval_dataset": job["dataset"], "eval_steps": 15}
    job["set"] = ["lambda_router_anchor=0.1", "lambda_balance=0.01"]
    for steps in (3, 5, 4) if device == "cpu" else (7,):
        killed_after(steps, program.command(stage, **job, output=tmp_path / "broken", resume=True))
    resumed, unbroken = (
        program.result(stage, **job, output=tmp_path / run, resume=True) for run in ("broken", "whole")
    )
    assert resumed["steps"] == 30
    assert program.metrics(tmp_path / "broken") == pytest.approx(program.metrics(tmp_path / "whole"), abs=1e-3)
    if device == "cpu":
        assert [item for item in resumed.items() if "eval" in item[0]] == [
            i for i in unbroken.items() if "eval" in i[0]
        ]
        weights = next((tmp_path / "whole").glob("*.safetensors"))
        assert (tmp_path / "broken" / weights.name).read_bytes() == weights.read_bytes()
        other = "orpo" if stage == "dpo" else "dpo"
        flags = job_for(other, tiny("qwen3_moe"), tmp_path) | {"output": tmp_path / "whole", "resume": True}
        assert "the command" in program.refusal(other, **flags)["message"]


@pytest.mark.parametrize("stage", ["dpo", "distill", "grpo"])
def test_a_small_budget_keeps_the_result(tiny, tmp_path, device, stage):
    job = job_for(stage, tiny("qwen3"), tmp_path, tiny("llama")) | {"device": device, "batch_size": 24, "max_steps": 2}
    parts = next(iter(program.result("plan", stage, **job)["parts"].values()))
    limit = sum(parts.values()) - parts["activations"] // 2
    plans = []
    for name, memory in (("whole", None), ("split", limit)):
        program.result(stage, **job, max_memory=memory, output=tmp_path / name)
        plans.append(json.loads((tmp_path / name / "checkpoints/step_2/state.json").read_text())["plan"])
    assert plans[1]["micro_tokens"] < plans[0]["micro_tokens"]
    for key in ("loss", "grad_norm"):
        assert program.metrics(tmp_path / "split", key) == pytest.approx(
            program.metrics(tmp_path / "whole", key), abs=1e-4
        )
    if device == "cpu":
        line = program.command(stage, **job, max_memory=limit, output=tmp_path / "watched")
        assert program.peak_seen_from_outside(line, device) <= limit


def test_a_teacher_is_offloaded(tiny, tmp_path):
    teacher = tiny("llama", hidden_size=256, intermediate_size=4096, num_hidden_layers=4)
    job = job_for("distill", tiny("qwen3"), tmp_path, teacher) | {"device": "cpu", "max_steps": 2}
    limit = program.result("plan", "distill", **job)["peak_bytes"]["cpu"] - (24 << 20)
    assert "teacher's layer" in program.run("distill", **job, max_memory=limit, output=tmp_path / "offloaded").stderr
    program.result("distill", **job, output=tmp_path / "resident")
    assert program.metrics(tmp_path / "offloaded") == pytest.approx(program.metrics(tmp_path / "resident"), abs=1e-5)


def test_grpo_runs_a_bfloat16_checkpoint_as_float32_and_learns(tiny, tmp_path, device):
    job = job_for("grpo", tiny("qwen3", dtype=torch.bfloat16), tmp_path) | {"device": device, "beta": None}
    job |= {"eval_dataset": job["dataset"], "eval_on_start": True, "max_steps": 25, "learning_rate": 1e-2}
    job |= {"reward": "regex:^[a-z ]", "num_generations": 16, "max_completion_length": 2, "output": tmp_path / "out"}
    program.result("grpo", **job, dtype="float32", device_map="auto")
    before, after = program.metrics(job["output"], "eval_reward")
    assert after > before + 0.3


def test_dpo_starts_at_even_odds_on_a_quantized_base(tiny, tmp_path, device):
    job = job_for("dpo", tiny("qwen3", dtype=torch.bfloat16), tmp_path) | {"device": device, "max_steps": 1}
    first = program.result("dpo", **job, quantize="affine4", output=tmp_path / "out")["first_loss"]
    assert first == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-6 if device == "cpu" else 5e-3)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "relaid",
    [
        lambda p, c, r: {
            "prompt": [turn("user", p)],
            "chosen": [turn("assistant", c)],
            "rejected": [turn("assistant", r)],
        },
        lambda p, c, r: {k: [turn("user", p), turn("assistant", a)] for k, a in (("chosen", c), ("rejected", r))},
        lambda p, c, r: (
            {"prompt": p} | {k: [turn("user", p), turn("assistant", a)] for k, a in (("chosen", c), ("rejected", r))}
        ),
        lambda p, c, r: {"question": p, "chosen": c, "rejected": r},
    ],
)
def test_preferences_in_other_layouts(tiny, tmp_path, relaid):
    job = {"model": tiny("llama"), "device": "cpu", "batch_size": 3}
    losses = []
    for name, rows in (("plain", preferences(3)), ("other", [relaid(*row.values()) for row in preferences(3)])):
        dataset = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        losses.append(program.result("orpo", **job, dataset=dataset, output=tmp_path / name)["loss"])
    assert losses[0] == losses[1]


def test_whole_texts_share_their_prompt(tiny, tmp_path):
    rows = [{"chosen": "Adding 1 gives 2.", "rejected": "Adding 1 gives 37."}]
    model = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    split = [{"prompt": "Adding 1 gives", "chosen": " 2.", "rejected": " 37."}]
    losses = [
        program.result("orpo", model=model, dataset=write_jsonl(tmp_path / "rows.jsonl", own), output=tmp_path / name)[
            "loss"
        ]
        for name, own in (("whole", rows), ("split", split))
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("stage", "flags", "named"),
    [
        ("dpo", {"lora_dropout": 0.1}, "--lora-dropout"),
        ("dpo", {"loss_type": "ipo"}, "--loss-type"),
        ("distill", {"teacher": None}, "--teacher"),
        ("distill", {"loss_type": "mse_loss"}, "--loss-type"),
        ("grpo", {"reward": None}, "--reward"),
        ("grpo", {"reward": "length"}, "regex:PATTERN"),
        ("grpo", {"reward": "regex:("}, "not valid"),
        ("grpo", {"reward_weights": "1,2"}, "--reward-weights"),
        ("grpo", {"num_iterations": 2}, "--num-iterations"),
        ("pretrain", {"tokenizer": None}, "--tokenizer"),
        ("pretrain", {"time_budget": "1h", "epochs": 2}, "--time-budget"),
        ("pretrain", {"time_budget": "soon"}, "30m"),
        ("train", {"set": "lambda_balanse=1"}, "lambda_balanse"),
        ("train", {"set": "lambda_balance=1"}, "no experts"),
    ],
)
def test_refusals(tiny, tmp_path, stage, flags, named):
    assert (
        named
        in program.refusal(stage, **job_for(stage, tiny("llama"), tmp_path) | flags, output=tmp_path / "out")["message"]
    )
    assert not (tmp_path / "out").exists()


def test_a_record_of_the_wrong_kind_is_named(tiny, dataset, tmp_path):
    message = program.refusal("dpo", model=tiny("llama"), dataset=dataset, output=tmp_path)["message"]
    assert "line 1: 'chosen' is missing" in message


def test_divergence_rolls_back_with_a_lower_rate(tiny, tmp_path):
    model = edit_config(shutil.copytree(tiny("llama"), tmp_path / "model"), initializer_range=0.02)
    job = job_for("pretrain", model, tmp_path) | {"device": "cpu", "max_steps": 30, "save_steps": 10}
    job |= {"learning_rate": 0.2, "lr_schedule": "constant", "divergence_factor": 1.25, "rollbacks": 8}
    result = program.result("pretrain", **job, output=tmp_path / "out")
    assert (result["steps"], result["rollbacks"] > 0) == (30, True)
    assert program.metrics(tmp_path / "out", "learning_rate")[-1] == 0.2 / 2 ** min(result["rollbacks"], 3)
    assert len(program.metrics(tmp_path / "out")) == 30
    job |= {"learning_rate": 100, "rollbacks": 2, "output": tmp_path / "lost"}
    assert "all 2 rollbacks" in program.refusal("pretrain", **job, status=1)["message"]


def test_a_time_budget_sets_the_schedule_and_the_checkpoints(tiny, tmp_path):
    job = job_for("pretrain", tiny("llama"), tmp_path) | {"time_budget": "1s", "save_steps": 0, "save_every": "0.2s"}
    job |= {"lr_schedule": "linear", "output": tmp_path / "out", "device": "cpu"}
    steps = program.result("pretrain", **job)["steps"]
    rates = program.metrics(job["output"], "learning_rate")
    assert rates == sorted(rates, reverse=True)
    assert json.loads((job["output"] / f"checkpoints/step_{steps}/state.json").read_text())["train"]["seconds"] >= 1
    assert len(list((job["output"] / "checkpoints").iterdir())) > 1
    assert program.result("pretrain", **job, resume=True)["steps"] == steps
