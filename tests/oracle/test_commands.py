"""The command line: flags, config files, chat, and the small commands."""

import json
import os
import signal
import subprocess
import time

import program
import pytest
import reference
import torch
from tiny_models import make_tokenizer
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

CONFIG = """# As pMetal lays it out
model:
  model_id: {model}
  dtype: float32
  use_flash_attention: true
lora:
  r: 4
  alpha: 8.0
  use_dora: false
  target_modules: [q_proj, v_proj]
training:
  learning_rate: 1.0e-3
  batch_size: 3
  max_steps: 50
  lr_scheduler: linear
  logging_steps: 1
  warmup_ratio: null
  output_dir: {output}
dataset:
  dataset_id: {dataset}
  shuffle: no
"""


@pytest.fixture
def infer(tiny):
    return lambda **flags: program.result("infer", model=tiny("llama"), device="cpu", **{"max_tokens": 12, **flags})


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_a_config_file_equals_its_flags_and_flags_win(tiny, dataset, tmp_path, saved):
    config = tmp_path / "run.yaml"
    config.write_text(saved(CONFIG.format(model=tiny("llama"), dataset=dataset, output=tmp_path / "file")))
    assert program.result("train", config=config, max_steps=3, device="cpu")["steps"] == 3
    flags = {"lora_r": 4, "lora_alpha": 8, "learning_rate": 1e-3, "batch_size": 3, "lr_schedule": "linear"}
    job = {"model": tiny("llama"), "dataset": dataset, "output": tmp_path / "flags", "max_steps": 3, "device": "cpu"}
    program.result("train", "--target-modules", "q_proj", "v_proj", **job, **flags, no_shuffle=True, logging_steps=1)
    assert program.metrics(tmp_path / "file") == program.metrics(tmp_path / "flags")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("training:\n  lerning_rate: 1\n", "line 2: lerning_rate"),
        ("lora:\n  use_dora: true\n", "use_dora"),
        ("lora:\n  bias: all\n", "bias"),
        ("epochs: many\n", "--epochs"),
        ("epochs: 1\nepochs: 2\n", "twice"),
        ("lora: [\n", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, named):
    (tmp_path / "run.yaml").write_text(text)
    assert named in program.refusal("train", config=tmp_path / "run.yaml")["message"]


@pytest.mark.parametrize(
    "words",
    [
        "--batch-size 0",
        "--learning-rate nan",
        "--lora-dropout 1",
        "--lr-schedule steep",
        "--max-memory lots",
        "--quantization nf5",
        "--quantize affine7",
        "--double-quant",
        "--embedding-lr 0.1",
        "--save-every 100",
        "--no-such-flag",
    ],
)
def test_a_bad_flag_is_named(tiny, dataset, tmp_path, words):
    error = program.refusal("train", *words.split(), model=tiny("llama"), dataset=dataset, output=tmp_path)
    assert words.split()[0] in error["message"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("eval -m m -d d --allow-other-base", "--allow-other-base needs --lora"),
        ("convert -m m -o o --force", "--force needs --lora"),
        ("bench --chat-template t", "--chat-template needs --dataset"),
        ("pretrain -m m -d d --allow-special-tokens", "--allow-special-tokens cannot be used here"),
        ("dataset split -d d -o o --lora a", "dataset split takes no --lora"),
        ("dataset validate -d d --chat-template t", "--chat-template needs --model"),
        ("dataset preview -m m -d d --overwrite", "dataset preview takes no --overwrite"),
        ("tokenizer encode -m m --encoding cp1252", "tokenizer encode takes no --encoding"),
        ("tokenizer train -d d -o o --no-special-tokens", "tokenizer train takes no --no-special-tokens"),
    ],
)
def test_a_flag_without_a_meaning_is_refused(line, said):
    assert said in program.refusal(*line.split())["message"]


def test_a_peers_speed_switch_gets_a_notice(tiny, dataset, tmp_path):
    done = program.run("train", model=tiny("llama"), dataset=dataset, output=tmp_path, max_steps=1, no_fused=True)
    assert done.returncode == 0
    assert "--no-fused has no effect" in done.stderr


def test_a_limit_on_a_device_that_is_not_used_gets_a_notice(tiny):
    done = program.run("infer", model=tiny("llama"), device="cpu", prompt="1", max_tokens=1, max_memory="cuda:1=8GiB")
    assert done.returncode == 0
    assert "limits cuda:1, which is not used" in done.stderr


@pytest.mark.parametrize("has_writer", [False, True])
def test_a_signal_ends_the_wait_for_a_silent_pipe(tiny, tmp_path, has_writer):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(program.command("infer", model=tiny("llama"), prompt_file=tmp_path / "pipe")) as process:
        try:
            with (tmp_path / ("pipe" if has_writer else "other")).open("w"):
                time.sleep(2)
                process.send_signal(signal.SIGTERM)
                assert process.wait(timeout=60) == 130
        finally:
            process.kill()


def test_cuda_never_falls_back(tiny):
    program.refusal("infer", model=tiny("llama"), prompt="1", device="cuda:99")


@pytest.mark.parametrize("prompt", ["[a,b]", "[[aa]]", "{}", '"quoted"', "-x", "--help", " 1,2 ", "%%", "line\nbreak"])
def test_a_prompt_stays_as_typed(infer, prompt):
    assert infer(prompt=prompt, max_tokens=1)["prompt_ids"] == make_tokenizer().encode(prompt)


def test_a_prompt_file_from_windows_reads_like_any_other(infer, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("\ufeff1 plus\r\n2?\r\n".encode())
    assert infer(prompt_file=tmp_path / "prompt.txt")["prompt_ids"] == make_tokenizer().encode("1 plus\n2?\n")


def test_streamed_text_equals_the_decoded_tokens(infer, tiny):
    flags = {"prompt": "What is", "seed": 3, "max_tokens": 60, "ignore_eos": True}
    answer = infer(**flags)
    assert answer["text"] == make_tokenizer().decode(answer["token_ids"])
    streamed = program.run("infer", model=tiny("llama"), device="cpu", **flags).stdout
    assert streamed == answer["text"].replace("\r\n", "\n").replace("\r", "\n") + "\n"
    assert infer(**flags | {"seed": 4})["token_ids"] != answer["token_ids"]


def test_samples_stay_within_what_transformers_would_allow(infer, tiny):
    flags = {"temperature": 0.6, "top_k": 12, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.5}
    answer = infer(prompt="What is 1 plus 2?", seed=1, max_tokens=150, ignore_eos=True, **flags)
    steps = [TemperatureLogitsWarper(0.6), TopKLogitsWarper(12), TopPLogitsWarper(0.8), MinPLogitsWarper(0.3)]
    process = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(1.5), *steps])
    ids, start = torch.tensor([answer["prompt_ids"] + answer["token_ids"]]), len(answer["prompt_ids"])
    logits = reference.load(tiny("llama"))(ids).logits[0].detach()
    allowed = torch.cat([process(ids[:, :end], logits[None, end - 1]) for end in range(start, ids.shape[1])])
    assert reference.picked(allowed, answer["token_ids"]).isfinite().all()
    assert allowed.argmax(-1).tolist() != answer["token_ids"]
    own = reference.picked(logits[start - 1 :].log_softmax(-1), answer["token_ids"])
    assert answer["logprobs"] == pytest.approx(own.tolist(), abs=1e-4)


def test_the_context_bounds_prompt_and_answer(infer, tiny):
    answer = infer(prompt="1 2 3", max_context=9, max_tokens=10**9, ignore_eos=True)
    assert len(answer["prompt_ids"] + answer["token_ids"]) == 9
    assert "--max-context" in program.refusal("infer", model=tiny("llama"), prompt="1" * 3000)["message"]
    assert "empty" in program.refusal("infer", model=tiny("llama"), prompt="")["message"]


def test_a_conversation_keeps_its_history(infer, tiny):
    turns = infer(stdin="What is 1 plus 2?\r\n\nAnd 3?\n/reset\nAnd 3?\n", system="Add.", temperature=0)["turns"]
    roles = ["system", "user", "assistant", "user"]
    contents = ["Add.", "What is 1 plus 2?", turns[0]["text"], "And 3?"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    expected = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert turns[1]["prompt_ids"] == expected
    for turn in turns:  # the later ones start from what the cache already holds
        theirs = reference.log_probs(reference.load(tiny("llama")), turn["prompt_ids"], turn["token_ids"])
        assert turn["logprobs"] == pytest.approx(theirs.max(-1).values.tolist(), abs=1e-4)
    assert turns[2]["prompt_ids"] == infer(prompt="And 3?", system="Add.")["prompt_ids"]


def test_an_answer_ends_at_the_stop_token(tiny, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "1 plus 1?", "completion": "It gives 2."}))
    job = {"model": tiny("llama"), "device": "cpu"}
    program.result("train", **job, dataset=tmp_path / "data.jsonl", output=tmp_path, epochs=60, learning_rate=5e-3)
    answer = program.result("infer", **job, lora=tmp_path, chat=True, prompt="1 plus 1?", temperature=0)
    assert (answer["text"], answer["token_ids"][-1], answer["finish_reason"]) == ("It gives 2.", 2, "stop")


def test_tokenizer(tiny):
    text = "Grüße, 世界 🌍\n"
    ids = program.result("tokenizer", "encode", model=tiny("llama"), stdin=text)["ids"]
    assert ids == make_tokenizer().encode(text)
    request = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    rendered = program.result("tokenizer", "render", model=tiny("llama"), stdin=request)["text"]
    assert rendered == "<|open|>user\nHi<|close|>\n<|open|>assistant\n"


def test_bench_trains_and_generates(tiny, device):
    figures = program.result("bench", model=tiny("qwen3"), device=device, steps=2, depth=100, decode_tokens=4)
    assert all(value > 0 for work in ("train", "prefill", "decode") for value in figures[work].values())
    assert 5 < figures["last_loss"] < 8
