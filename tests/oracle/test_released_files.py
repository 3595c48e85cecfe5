"""What users stored with a release opens in every later one. Nothing in released/ may ever be rewritten."""

import json
import shutil
from pathlib import Path

import program
import pytest
from stages import STAGES


@pytest.fixture(params=sorted((Path(__file__).parent / "released").iterdir()), ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return {output: run for file in Path().glob("*runs.json") for output, run in json.loads(file.read_text()).items()}


def resume(run):
    return [*run["command"].split(), "--max-steps=4", "--resume", "--device=cpu"]


def test_a_run_of_each_stage_resumes(stored):
    assert {run["command"].split()[0] for run in stored.values()} == set(STAGES)
    for output, run in stored.items():
        assert "Resuming from" in program.run(*resume(run), output=output).stderr
        assert program.metrics(output) == pytest.approx(run["losses"], abs=1e-4)
        if "grad_norms" in run:  # GRPO's loss is near 0 whatever it does
            assert program.metrics(output, "grad_norm") == pytest.approx(run["grad_norms"], abs=1e-4)


@pytest.mark.parametrize(
    ("output", "flag", "had"),
    [
        ("lora", "--weight-decay=0.5", "0.01"),
        ("dpo", "--beta=0.1", "0.3"),
        ("orpo", "--nll=sequence", '"answer"'),
        ("distill", "--loss-type=kl_divergence", '"jensen_shannon"'),
        ("grpo", "--loss-type=dapo", '"dr_grpo"'),
        ("grpo", "--scale-rewards=group", '"batch"'),
    ],
)
def test_its_settings_are_still_checked(stored, output, flag, had):
    message = program.refusal(*resume(stored[output]), flag, output=output)["message"]
    assert f"{flag.partition('=')[0]} has changed: the run had {had}," in message


def test_data_that_read_differently_name_the_way_on(stored):
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("make", "give"))
    message = program.refusal(*resume(stored["lora"]), output="lora")["message"]
    assert "this version reads those records differently" in message
    assert "--lora lora/checkpoints/step_2 " in message
    words = [word for word in resume(stored["lora"]) if word != "--resume"]
    assert program.result(*words, lora="lora/checkpoints/step_2", output="further")["steps"] == 4


def test_its_evaluation_counts_for_the_best_checkpoint(stored):
    words = [*resume(stored["dpo"]), "--max-steps=2"]
    assert program.result(*words, output="dpo")["best_checkpoint"] == "dpo/checkpoints/step_2"


def test_a_newer_format_is_refused_by_name(stored):
    for output, name in [("lora", "lora/checkpoints/step_2/state.json"), ("model", "shards/shards_manifest.json")]:
        Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 1000}))
        message = program.refusal(*resume(stored[output]), output=output)["message"]
        assert name in message
        assert "a newer Ferrule wrote it" in message
