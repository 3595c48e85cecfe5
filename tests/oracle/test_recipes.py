"""A recipe's stage is finished only while it has its result, and its data are those that it was trained on."""

import json
import shutil
from pathlib import Path

import program
import pytest
from stages import preferences
from tiny_models import records, write_jsonl

RECIPE = """defaults: {model: model, max_steps: 2, device: cpu, threads: 1}
stages:
  - {command: tokenizer, dataset: text.txt, vocab_size: 270}
  - {command: train, dataset: chats.jsonl}
  - {command: dpo, dataset: pairs.jsonl}
"""
ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def folder(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "model")
    (tmp_path / "text.txt").write_text("one two three " * 50)
    write_jsonl(tmp_path / "chats.jsonl", records(8))
    write_jsonl(tmp_path / "pairs.jsonl", preferences(8))
    (tmp_path / "recipe.yaml").write_text("output: out\n" + RECIPE)
    assert stages_run(tmp_path) == ["tokenizer", "train", "dpo"]
    return tmp_path


def stages_run(folder, **flags):
    done = program.run("run", folder / "recipe.yaml", **flags)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stderr.splitlines() if line.startswith("Stage ")]
    return [line.split()[-1] for line in lines if not line.endswith("which is finished")]


def test_a_stage_stays_finished_on_another_machine_and_without_its_checkpoints(folder, tmp_path_factory):
    shutil.rmtree(folder / "out/train/checkpoints")
    (folder / "chats.jsonl").touch()
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("elsewhere") / "moved")
    assert stages_run(moved, max_memory="4GiB") == []


@pytest.mark.parametrize("lost", [f"train/{ADAPTER}", "tokenizer/tokenizer.json"])
def test_a_lost_result_is_made_again(folder, lost):
    before = (folder / "out" / lost).read_bytes()
    (folder / "out" / lost).unlink()
    assert stages_run(folder) == [str(Path(lost).parent)]
    assert (folder / "out" / lost).read_bytes() == before


@pytest.mark.parametrize(
    ("changed", "text", "result", "again"),
    [
        ("chats.jsonl", json.dumps(records(1, seed=9)[0]), f"train/{ADAPTER}", ["train", "dpo"]),
        ("text.txt", "four five six " * 50, "tokenizer/tokenizer.json", ["tokenizer"]),
    ],
    ids=["train", "tokenizer"],
)
def test_other_data_need_overwrite(folder, changed, text, result, again):
    before = (folder / "out" / result).read_bytes()
    (folder / changed).write_text(text)
    message = program.refusal("run", folder / "recipe.yaml")["message"]
    assert message.startswith(f"stage {again[0]}: ")
    assert "--overwrite" in message
    assert (folder / "out" / result).read_bytes() == before
    assert stages_run(folder, overwrite=True) == again
    assert (folder / "out" / result).read_bytes() != before
    assert stages_run(folder) == []


def test_a_stage_without_digests_is_checked_by_its_checkpoint(folder):
    for file in folder.glob("out/*/stage.json"):
        file.write_text(json.dumps({key: json.loads(file.read_text())[key] for key in ("arguments", "result")}))
    shutil.rmtree(folder / "out/train/checkpoints")
    before = (folder / "out/dpo" / ADAPTER).read_bytes()
    assert stages_run(folder) == ["tokenizer", "dpo"]
    assert (folder / "out/dpo" / ADAPTER).read_bytes() == before


def test_no_stage_writes_where_an_earlier_one_reads(folder):
    (folder / "model").rename(folder / "dpo")
    (folder / "recipe.yaml").write_text("output: .\n" + RECIPE.replace("model: model", "model: dpo"))
    assert "starts from" in program.refusal("run", folder / "recipe.yaml", overwrite=True)["message"]


def test_lists_of_data_and_a_template_work_in_recipes_and_config_files(tiny, tmp_path):
    write_jsonl(tmp_path / "a,1.jsonl", records(3))
    write_jsonl(tmp_path / "b.jsonl", records(4, seed=1))
    template = (tiny("llama") / "chat_template.jinja").read_text()
    (tmp_path / "own.jinja").write_text("Read this. " + template)
    job = {"model": tiny("llama"), "device": "cpu"}
    files = [tmp_path / "a,1.jsonl", tmp_path / "b.jsonl"]
    own = {"chat_template": tmp_path / "own.jinja"}
    expected = program.result("train", **job, **own, dataset=files, output=tmp_path / "flags")
    assert expected["steps"] == 7

    (tmp_path / "run.yaml").write_text(f"dataset: {json.dumps(list(map(str, files)))}\n")
    from_file = program.result("train", **job, **own, config=tmp_path / "run.yaml", output=tmp_path / "file")
    stage = f'{{command: train, model: {job["model"]}, dataset: ["a,1.jsonl", b.jsonl], chat_template: own.jinja}}'
    (tmp_path / "recipe.yaml").write_text(f"output: out\nstages: [{stage}]\n")
    from_recipe = program.result("run", tmp_path / "recipe.yaml", device="cpu")["stages"]["train"]
    assert {(run["tokens"], run["loss"]) for run in (from_file, from_recipe)} == {
        (expected["tokens"], expected["loss"])
    }
