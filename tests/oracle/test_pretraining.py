"""From text to a model: the tokenizer, shards, windows, and recipes."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import program
import pytest
import reference
import torch
from stages import job_for, rows_for
from test_stages import killed_after
from tiny_models import records, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/chronos"
TEXTS = [row["text"] for row in rows_for("pretrain", 24)]


def test_the_tokenizer_is_the_one_that_tokenizers_trains(tmp_path):
    draw = random.Random(0)
    words = ["".join(draw.choices("aaabcdeéß語 \n'1", k=draw.randint(1, 9))) for _ in range(400)]
    texts = [" ".join(draw.choices(words, k=50)) for _ in range(200)]
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    program.result("tokenizer", "train", dataset=corpus, vocab_size=700, threads=0, output=tmp_path / "made")
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    settings = {"min_frequency": 2, "show_progress": False, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    theirs.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=700, special_tokens=special, **settings))
    ours = AutoTokenizer.from_pretrained(tmp_path / "made")
    assert (ours.get_vocab(), ours.eos_token_id) == (theirs.get_vocab(), 2)
    encoded = program.result("tokenizer", "encode", model=tmp_path / "made", stdin=texts[0])["ids"]
    assert encoded == ours.encode(texts[0]) == theirs.encode(texts[0]).ids
    assert "--overwrite" in program.refusal("tokenizer", "train", dataset=corpus, output=tmp_path / "made")["message"]


def stream_of(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [token for text in TEXTS for token in [*tokenizer.encode(text), 2]]


def first_loss(model, dataset, output, **flags):
    flags = {"max_seq_len": 50, "batch_size": 5, "max_steps": 1, "no_shuffle": True, "device": "cpu", **flags}
    return program.result("pretrain", model=model, dataset=dataset, output=output, **flags)["loss"]


@pytest.mark.parametrize("masks", [True, False])
def test_windows_and_document_masking(tiny, tmp_path, device, masks):
    ids, pieces = stream_of(tiny("mistral")), []
    for index, token in enumerate(ids[:250]):
        if index % 50 == 0 or (masks and ids[index - 1] == 2):
            pieces.append([])
        pieces[-1].append(token)
    theirs = reference.mean_loss(reference.load(tiny("mistral")), [(p[:1], p[1:]) for p in pieces if len(p) > 1])
    corpus = write_jsonl(tmp_path / "corpus.jsonl", rows_for("pretrain", 24))
    ours = first_loss(tiny("mistral"), corpus, tmp_path / "out", device=device, no_document_masking=not masks)
    assert ours == pytest.approx(theirs.item(), abs=1e-4)


def write_shard(folder, ids, dtype):
    folder.mkdir(parents=True)
    numpy.array(ids, dtype).tofile(folder / "part0.bin")
    (folder.parents[1] / "shards_manifest.json").write_text(json.dumps({"dtype": dtype}))
    return folder


def test_a_corpus_in_any_form_gives_the_same_tokens(tiny, tmp_path):
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (tmp_path / "clean.jsonl").write_text("\n".join(lines))
    (tmp_path / "windows.jsonl").write_text("\ufeff" + "\r\n\r\n".join([*lines, '{"text": " "}']), newline="")
    (tmp_path / "array.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=2))
    (tmp_path / "folder/deeper").mkdir(parents=True)
    for index, text in enumerate(TEXTS):
        (tmp_path / f"folder/deeper/{index:02}.TXT").write_text("\ufeff" + text)
    for dtype in ("uint16", "uint32"):
        write_shard(tmp_path / dtype / "pretrain/train", stream_of(tiny("llama")), dtype)
    names = ["clean.jsonl", "windows.jsonl", "array.json", "folder", "uint16", "uint32/pretrain/train"]
    assert len({first_loss(tiny("llama"), tmp_path / name, tmp_path / "out", overwrite=True) for name in names}) == 1


def test_text_is_tokenized_once_and_read_in_pieces(tiny, tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", rows_for("pretrain", 24) * 900)
    job = job_for("pretrain", tiny("llama"), tmp_path) | {"dataset": corpus, "max_steps": 1, "output": tmp_path / "out"}
    assert program.result("plan", "pretrain", **job)["fits"]
    assert not job["output"].exists()
    assert ["Tokenizing" in program.run("pretrain", **job, overwrite=True).stderr for _ in range(2)] == [True, False]
    [shard] = job["output"].glob("shards/*/tokens.bin")
    assert numpy.fromfile(shard, "uint16").tolist() == stream_of(tiny("llama")) * 900
    with corpus.open("a") as file:
        file.write('{"txet": "a"}\n')
    assert "line 21601: 'text' is missing" in program.refusal("pretrain", **job, overwrite=True)["message"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_token_cache_keeps_no_stale_copy(tiny, tmp_path, is_shared):
    cache = tmp_path / ("cache" if is_shared else "out/shards")
    write_shard(cache / "my/own", [5, 6], "uint16")
    job = {"model": tiny("llama"), "device": "cpu", "max_seq_len": 32, "max_steps": 1, "output": tmp_path / "out"}
    job |= {"shards": cache if is_shared else None, "overwrite": True, "eval_dataset": tmp_path / "valid.txt"}
    job["eval_dataset"].write_text(TEXTS[0])
    for name, text in [("a.txt", TEXTS[1]), ("b.txt", TEXTS[2]), ("b.txt", TEXTS[3]), ("b.txt", TEXTS[4])]:
        (tmp_path / name).write_text(text)
        program.result("pretrain", **job, dataset=tmp_path / name)
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    kept = [tokenizer.decode(numpy.fromfile(path, "uint16"), True) for path in cache.glob("*/tokens.bin")]
    assert sorted(kept) == sorted([TEXTS[0], TEXTS[4], *TEXTS[1 : 1 + is_shared]])
    assert (cache / "my/own/part0.bin").exists()


def test_corpora_are_joined_and_bad_records_counted(tiny, tmp_path):
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (tmp_path / "a.txt").write_text("\n".join([*lines[:9], '{"text": "cut', '{"txet": "a"}', *lines[9:]]))
    shards = write_shard(tmp_path / "ready/pretrain/train", [5] * 100, "uint16")
    job = {"model": tiny("llama"), "device": "cpu", "max_seq_len": 32, "max_steps": 1, "output": tmp_path / "out"}
    job |= {"dataset": [tmp_path / "a.txt", shards], "overwrite": True}
    for _ in range(2):
        said = program.run("pretrain", **job, skip_bad_records=True).stderr
        assert "2 bad records were skipped" in said
        assert f": {len(stream_of(tiny('llama'))) + 100} tokens in" in said
    assert "a.txt line 10: not valid JSON" in program.refusal("pretrain", **job)["message"]


def test_a_plan_for_long_windows_holds_none(tiny, tmp_path):
    job = {"model": tiny("llama", max_position_embeddings=1 << 20), "device": "cpu", "dataset": tmp_path / "a.txt"}
    # Whether it fits is up to the machine.
    line = ["sh", "-c", '"$@" || [ $? = 3 ]', "sh", *program.command("plan", "pretrain", **job, max_seq_len=10**6)]
    assert program.peak_seen_from_outside(line, "cpu") < 200 << 20


def test_a_stray_id_in_a_shard_is_refused_with_the_range(tiny, tmp_path):
    folder = write_shard(tmp_path / "shards/pretrain/train", [5] * 300_000 + [6399, 7], "uint16")
    error = program.refusal("pretrain", model=tiny("llama"), dataset=folder, output=tmp_path / "out")
    assert "token 300000 has the id 6399" in error["message"]
    assert "ids from 5 to 6399, and the model takes 0 to 418" in error["message"]


def test_answer_shards(tiny, tmp_path):
    pairs = reference.examples(tiny("llama"), records(4))
    folder = write_shard(
        tmp_path / "shards/sft/train", [t for prompt, answer in pairs for t in prompt + answer], "uint16"
    )
    ends = numpy.cumsum([0] + [len(prompt + answer) for prompt, answer in pairs])
    ends.tofile(folder / "part0.idx")
    numpy.array([len(prompt) for prompt, _ in pairs], "int32").tofile(folder / "part0.plen")
    job = {
        "model": tiny("llama"),
        "dataset": tmp_path / "shards",
        "batch_size": 4,
        "output": tmp_path / "out",
        "overwrite": True,
    }
    model = reference.load(tiny("llama"))
    assert program.result("train", **job)["loss"] == pytest.approx(reference.mean_loss(model, pairs).item(), abs=1e-4)
    numpy.isin(numpy.arange(ends[-1]) + 1, ends).astype("uint8").tofile(folder / "part0.lmask")
    last_only = reference.mean_loss(model, [(prompt + answer[:-1], answer[-1:]) for prompt, answer in pairs])
    assert program.result("train", **job)["loss"] == pytest.approx(last_only.item(), abs=1e-4)
    ends[::-1].tofile(folder / "part0.idx")
    assert "part0.idx" in program.refusal("train", **job)["message"]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3", "qwen3_5"])
def test_a_new_model_learns_and_opens_in_transformers(tiny, tmp_path, device, name):
    job = job_for("pretrain", tiny(name), tmp_path) | {"device": device, "max_steps": 60, "learning_rate": 5e-3}
    job |= {"set": "initializer_range=0.02", "dtype": "bfloat16", "output": tmp_path / "out"}
    result = program.result("pretrain", **job, eval_dataset=job["dataset"])
    assert result["first_loss"] == pytest.approx(torch.tensor(419.0).log().item(), abs=0.2)
    assert result["eval_loss"] < 2.5
    ids = stream_of(tiny(name))[:48]
    assert reference.mean_loss(reference.load(job["output"]), [(ids[:1], ids[1:])]) < 2.5


@pytest.fixture
def recipe(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "example", ignore=shutil.ignore_patterns("data", "output"))
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    return folder / "six_stages.yaml"


def test_the_example_runs_all_six_stages_through_kills(recipe, tmp_path):
    flags = {"device": "cpu", "output": tmp_path / "broken"}
    for steps in (3, 25, 8):
        killed_after(steps, program.command("run", recipe, **flags))
    resumed = program.result("run", recipe, **flags)
    whole = program.result("run", recipe, device="cpu")
    assert list(whole["stages"]) == ["tokenizer", "pretrain", "sft", "dpo", "orpo", "grpo", "distill"]
    assert whole["stages"]["pretrain"]["eval_loss"] < whole["stages"]["pretrain"]["first_loss"] / 3
    assert len({Path(run["output"], "model.safetensors").read_bytes() for run in (resumed, whole)}) == 1
    assert program.metrics(recipe.parent / "output/grpo", "reward")[-1] > 0.25  # the commonest sum would give 0.11
    answer = program.result("infer", model=whole["output"], chat=True, prompt="What is 3 plus 4?", temperature=0)
    assert re.fullmatch(r"\d plus \d is \d+\.", answer["text"])

    again = program.run("run", recipe, device="cpu")
    assert again.stderr.count("which is finished") == 7
    recipe.write_text(recipe.read_text().replace("beta: 0.04", "beta: 0.05"))
    assert "stage grpo: cannot resume, since --beta" in program.refusal("run", recipe, device="cpu")["message"]


def test_adapters_and_time_pass_from_stage_to_stage(tiny, tmp_path):
    for stage in ("train", "dpo"):
        job_for(stage, tiny("llama"), tmp_path)
    text = f"""time_budget: 1s
defaults: {{model: {tiny("llama")}, device: cpu}}
stages:
  - {{command: train, dataset: train.jsonl, lora-r: 2, time_share: 0.25}}
  - {{command: dpo, dataset: dpo.jsonl, time_share: 0.5, no_shuffle: yes}}
"""
    (tmp_path / "recipe.yaml").write_text("\ufeff" + text, newline="\r\n")
    output = Path(program.result("run", tmp_path / "recipe.yaml", output=tmp_path / "out")["output"])
    assert json.loads((output / "adapter_config.json").read_text())["r"] == 2
    assert "--time-budget=0.5" in json.loads((output / "stage.json").read_text())["arguments"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("alpha:", "alfa:", "stage distill: .*--alfa"),
        ("stage:sft", "stage:later", "line .*stage:later"),
        ("data/prompts.jsonl", "data/none.jsonl", "none.jsonl, does not exist"),
        ("command: orpo", "command: kto", "'command' must be"),
        ("command: orpo", "command: dpo", "give it a name"),
        ("stages:", "phases:", "'phases' is none of"),
        ("stages:", "stages: [", "not valid YAML"),
    ],
)
def test_a_fault_in_any_stage_is_found_before_the_first_runs(recipe, old, new, named):
    recipe.write_text(recipe.read_text().replace(old, new))
    assert re.search(named, program.refusal("run", recipe)["message"])
    assert not (recipe.parent / "output").exists()
