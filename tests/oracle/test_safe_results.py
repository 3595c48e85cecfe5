"""A run replaces nothing unasked, keeps its result on a full disk, saves no broken weights, and keeps its best."""

import contextlib
import json
import math
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import program
import pytest
from tiny_models import records, write_jsonl

ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def job(tiny, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("llama"), "model")
    shutil.copy(dataset, "data.jsonl")
    return {"model": "model", "dataset": "data.jsonl", "output": "out", "device": "cpu", "threads": 1, "max_steps": 2}


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def refused_untouched(*words, **flags):
    before = contents()
    message = program.refusal(*words, **flags)["message"]
    assert contents() == before
    return message


def steps_kept(output="out"):
    return sorted(int(path.name.removeprefix("step_")) for path in Path(output, "checkpoints").glob("step_*"))


def loss_of(adapter, dataset="data.jsonl"):
    return program.result("eval", model="model", lora=adapter, dataset=dataset, device="cpu", threads=1)["loss"]


def test_resume_replaces_only_what_came_from_its_checkpoints(job):
    job |= {"lr_schedule": "constant", "max_steps": 6, "save_steps": 2}
    program.result("train", **job)
    shutil.rmtree("out/checkpoints/step_6")
    assert "has reached step 6" in refused_untouched("train", **job | {"max_steps": 5}, resume=True)
    program.result("train", **job | {"output": "other", "seed": 1, "lora_alpha": 8})
    for name in (ADAPTER, "adapter_config.json"):
        shutil.copy(f"other/{name}", "out")
        assert f"{name} is not what this run wrote" in refused_untouched("train", **job, resume=True)
    shutil.rmtree("out/checkpoints")
    assert "no checkpoint to resume from" in refused_untouched("train", **job, resume=True)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "held", ["model-00001-of-00002.safetensors", "adapters.safetensors", "tokenizer.json", "metrics.jsonl"]
)
def test_anothers_files_need_overwrite(job, held, resume):
    Path("out").mkdir()
    Path("out", held).write_text('{"text": "mine"}\n')
    assert held in refused_untouched("train", **job, resume=resume)


@pytest.mark.parametrize(
    "flags",
    [
        {"output": "new/../model"},
        {"output": "new/../link/"},
        {"model": "linked", "output": "model"},
        {"dataset": "out/metrics.jsonl"},
        {"eval_dataset": "out/checkpoints/step_1/rows.jsonl"},
        {"chat_template": "out/chat_template.jinja"},
        {"log_metrics": "data.jsonl"},
        {"log_metrics": "new/../link/config.json"},
        {"log_metrics": f"out/{ADAPTER}"},
        {"log_metrics": "missing/log.jsonl"},
        {"log_metrics": "/dev/stdout"},
    ],
    ids=str,
)
def test_not_even_overwrite_replaces_an_input(job, flags):
    Path("link").symlink_to("model")
    shutil.copytree("model", "linked", copy_function=lambda file, link: Path(link).symlink_to(Path(file).resolve()))
    Path("out/checkpoints/step_1").mkdir(parents=True)
    for name in ("out/metrics.jsonl", "out/checkpoints/step_1/rows.jsonl"):
        shutil.copy("data.jsonl", name)
    shutil.copy("model/chat_template.jinja", "out")
    message = refused_untouched("train", **job | flags, overwrite=True)
    assert ("--log-metrics" if "log_metrics" in flags else "--output") in message


def test_log_metrics_replaces_only_metrics(job):
    shutil.copy("data.jsonl", "other.jsonl")
    assert "--overwrite" in refused_untouched("train", **job, log_metrics="other.jsonl")
    for output in ("first", "second"):
        program.result("train", **job | {"output": output}, log_metrics="log.jsonl")
        assert Path("log.jsonl").read_text() == Path(output, "metrics.jsonl").read_text()


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_was_still_reading_does_not_replace_a_faster_one(job, resume):
    os.mkfifo("slow.jsonl")
    line = program.command("train", **job | {"dataset": "slow.jsonl"}, resume=resume)
    with subprocess.Popen(line, stderr=subprocess.PIPE) as slow, Path("slow.jsonl").open("w") as pipe:
        program.result("train", **job)
        before = contents("out")
        pipe.write(Path("data.jsonl").read_text())
        pipe.close()
        slow.communicate(timeout=60)
    assert (slow.returncode, contents("out")) == (2, before)


def test_an_overwritten_run_leaves_nothing_stale_and_takes_nothing_else(job):
    program.result("train", **job | {"output": "fresh"})
    write_jsonl(Path("text.jsonl"), [{"text": row["output"]} for row in records(30)])
    program.result("pretrain", **job | {"dataset": "text.jsonl", "max_steps": 3}, max_seq_len=16)
    Path("out/model-00002-of-00002.safetensors").write_text("of an older model")
    mine = {"notes.txt", "model_backup.safetensors", "checkpoints/notes.txt", "rows.jsonl", "stage.json"}
    for name in mine:
        Path("out", name).write_text("mine")
    program.result("train", **job, overwrite=True)
    assert set(contents("out")) == set(contents("fresh")) | mine


def test_tokenizer_train_replaces_nothing_unasked(job):
    Path("text.txt").write_text("one two three " * 50)
    flags = {"dataset": "text.txt", "vocab_size": 270}
    assert "--overwrite" in refused_untouched("tokenizer", "train", **flags, output="new/../model")
    Path("made").mkdir()
    shutil.copy("text.txt", "made/merges.txt")
    own = flags | {"dataset": "made/merges.txt", "output": "made", "overwrite": True}
    assert "which --dataset reads" in refused_untouched("tokenizer", "train", **own)
    program.result("tokenizer", "train", **flags, output="made", overwrite=True)
    assert set(contents("made")) == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture
def disk(job):
    """disk(bytes) makes the folder "disk" one of that size."""
    Path("disk").mkdir()
    place = Path("disk").resolve()

    def mount(size):
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", place], capture_output=True
        ).returncode:
            pytest.skip("a small disk takes the right to mount one")

    yield mount
    if place.is_mount():
        subprocess.run(["umount", "-l", place], check=True)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_the_plan_covers_what_is_written(job, kind):
    job |= {"fine_tune_type": kind, "max_steps": 9, "save_steps": 2}
    planned = program.result("plan", "train", **job)["disk"]
    assert planned["checkpoints"] == 4  # three, and the one that is being written
    program.result("train", **job)
    sizes = {name: len(data) for name, data in contents("out").items()}
    for key, folder in [("result_bytes", "."), ("checkpoint_bytes", "checkpoints/step_9")]:
        written = sum(size for name, size in sizes.items() if Path(name).parent == Path(folder))
        assert written <= planned[key] < written + 200_000


def test_a_result_that_cannot_fit_is_refused_and_one_that_can_is_written(job, disk):
    job |= {"fine_tune_type": "full", "output": "disk/out"}
    needed = program.result("plan", "train", **job)["disk"]["result_bytes"]
    disk(needed + 65536)
    Path("disk/other").write_bytes(b"x" * 131072)
    assert not program.result("plan", "train", **job)["fits"]
    error = program.refusal("train", **job, status=3)
    assert error["available_bytes"] < error["needed_bytes"] == needed
    Path("disk/other").unlink()
    assert "0 of the 1 checkpoints" in program.run("train", **job).stderr
    program.result("train", **job | {"output": "roomy"})
    assert Path("disk/out/model.safetensors").read_bytes() == Path("roomy/model.safetensors").read_bytes()
    program.result("train", **job, overwrite=True)


def test_the_result_and_the_metrics_outlast_a_disk_that_fills(job, disk):
    disk(4 << 20)
    job |= {"output": "disk/out", "max_steps": 10**6, "save_steps": 50, "logging_steps": 1}
    with subprocess.Popen(program.command("train", **job), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step "))
        process.send_signal(signal.SIGSTOP)
        with Path("disk/filler").open("wb", 0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(b"x" * 4096)
        process.send_signal(signal.SIGCONT)
        next(line for line in process.stderr if line.startswith("The metrics are held back"))
        process.terminate()
        said = process.stderr.read()
    assert process.returncode == 130, said
    assert math.isfinite(loss_of("disk/out"))
    steps = program.metrics("disk/out", "step")
    assert steps == list(range(1, len(steps) + 1))
    assert f"after step {steps[-1]}," in said


def test_a_run_goes_on_past_a_checkpoint_that_cannot_be_written(job):
    job |= {"lr_schedule": "constant", "max_steps": 8, "save_steps": 2}
    program.result("train", **job | {"output": "unbroken"})
    program.result("train", **job | {"max_steps": 4})
    size = Path("out", ADAPTER).stat().st_size + 4096  # room for the adapter, but not for its moments
    done = program.run(
        "train", **job, resume=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    )
    assert (done.returncode, steps_kept()) == (0, [2, 4])
    assert "Saving the checkpoint of step 8 failed" in done.stderr
    assert contents("out")[ADAPTER] == contents("unbroken")[ADAPTER]


@pytest.fixture
def diverging(job):
    """Its rate rises until one update leaves weights that overflow. That step's own loss is still finite."""
    job |= {"learning_rate": 1e6, "warmup_steps": 200, "max_steps": 200}
    assert "no finite loss" in program.refusal("train", **job | {"output": "probe"}, save_steps=1, status=1)["message"]
    return job, steps_kept("probe")[-1] + 1


def test_weights_without_a_finite_loss_are_never_saved(diverging):
    job, broken = diverging
    assert all(math.isfinite(loss_of(f"probe/checkpoints/step_{step}")) for step in steps_kept("probe"))
    for flags in ({}, {"eval_dataset": "data.jsonl"}):
        program.refusal("train", **job | {"max_steps": broken}, **flags, status=1)
        assert not list(Path("out").rglob("*.safetensors"))
        shutil.rmtree("out")


def test_a_rollback_goes_to_weights_that_work(diverging):
    job, broken = diverging
    said = program.run("train", **job, save_steps=broken, rollbacks=1).stderr
    assert f"Step {broken} diverged, since its weights give no finite loss; going on from step 0" in said


def test_a_rollback_at_the_end_of_a_time_budget_is_no_success(diverging):
    job, _ = diverging
    job |= {"max_steps": None, "warmup_steps": None, "learning_rate": 3e38, "time_budget": "1e-9s", "rollbacks": 3}
    assert "time ran out" in program.refusal("train", **job, status=1)["message"]


@pytest.fixture
def overfitting(job):
    """Its validation loss falls and then rises."""
    write_jsonl(Path("few.jsonl"), records(3, seed=5))
    job |= {"dataset": "few.jsonl", "eval_dataset": "data.jsonl", "learning_rate": 2e-2, "lr_schedule": "constant"}
    job |= {"max_steps": 60, "eval_steps": 3, "batch_size": 3}
    result = program.result("train", **job | {"output": "whole"}, save_steps=20)
    losses = program.metrics("whole", "eval_loss")
    best = 3 * (losses.index(min(losses)) + 1)
    assert best < 40
    return job, result, best, losses


def test_the_best_checkpoint_is_kept_and_named(overfitting):
    job, result, best, losses = overfitting
    assert result["best_checkpoint"] == f"whole/checkpoints/step_{best}"
    assert steps_kept("whole") == [best, 40, 60]
    assert result["best_checkpoint"] in Path("whole/report.html").read_text()
    assert loss_of(result["best_checkpoint"]) == pytest.approx(min(losses), abs=1e-5)
    for limit, expected in [(1, [best, 60]), (0, list(range(3, 61, 3)))]:
        program.result("train", **job, save_steps=3, save_total_limit=limit, overwrite=True)
        assert steps_kept() == expected
    assert program.result("train", **job | {"eval_dataset": None}, overwrite=True)["best_checkpoint"] is None


def stop_in_transformers(losses, patience):
    """The number of evaluations after which its callback ends a run."""
    from types import SimpleNamespace

    from transformers import EarlyStoppingCallback, TrainerControl, TrainerState

    callback, state, control = EarlyStoppingCallback(patience), TrainerState(), TrainerControl()
    arguments = SimpleNamespace(metric_for_best_model="loss", greater_is_better=False)
    for count, loss in enumerate(losses, 1):
        callback.on_evaluate(arguments, state, control, {"eval_loss": loss})
        if control.should_training_stop:
            return count
        state.best_metric = min(losses[:count])
    raise AssertionError("it never stops")


@pytest.mark.parametrize("ranks", [None, 2])
def test_early_stopping_ends_with_the_best_through_a_resume(overfitting, request, ranks):
    job, _, _, losses = overfitting
    if ranks:  # at this learning rate, their other order of sums soon gives another curve
        request.getfixturevalue("processes")
        program.result("train", **job | {"output": "shared"}, ranks=ranks)
        losses = program.metrics("shared", "eval_loss")
    seen = losses[: stop_in_transformers(losses, 3)]
    last, best = 3 * len(seen), 3 * (seen.index(min(seen)) + 1)
    job |= {"early_stopping_patience": 3, "load_best_model_at_end": True, "resume": True, "ranks": ranks}
    assert not program.result("train", **job | {"max_steps": last - 3})["stopped_early"]
    for _ in range(2):
        result = program.result("train", **job)
        assert (result["steps"], result["best_step"], result["stopped_early"]) == (last, best, True)
        assert result["eval_loss"] == pytest.approx(min(seen), rel=1e-6)
        assert Path("out", ADAPTER).read_bytes() == Path(result["best_checkpoint"], ADAPTER).read_bytes()


def test_other_validation_data_start_the_search_again(overfitting):
    job, _, _, _ = overfitting
    job |= {"output": "whole", "resume": True}
    assert program.result("train", **job | {"eval_dataset": "few.jsonl"})["best_step"] == 60
    lacking = job | {"eval_dataset": None, "early_stopping_patience": 1}
    assert "needs data to evaluate on" in program.refusal("train", **lacking)["message"]


def test_grpos_best_has_the_highest_reward(job):
    job |= {"reward": "regex:^[a-z ]", "max_completion_length": 2, "learning_rate": 1e-2, "max_steps": 6}
    result = program.result("grpo", **job, eval_dataset="data.jsonl", eval_steps=1)
    rewards = program.metrics("out", "eval_reward")
    assert result["best_step"] == rewards.index(max(rewards)) + 1
    assert len(set(rewards)) > 1


@pytest.mark.parametrize("flag", ["dataset", "eval_dataset", "chat_template"])
def test_ranks_refuse_a_pipe_at_once(job, flag):
    message = program.refusal("train", **job | {flag: "/dev/stdin"}, ranks=2)["message"]
    assert f"--{flag.replace('_', '-')} /dev/stdin is a pipe" in message


def test_closed_standard_streams_end_up_in_no_file(job):
    line = program.command("train", **job, logging_steps=1)
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *line]).returncode == 0
    assert program.metrics("out", "step") == [1, 2]
    assert not Path("out/.lock").read_bytes()


def test_a_records_escapes_do_not_reach_the_terminal(job):
    write_jsonl(Path("data.jsonl"), [{"messages": [{"role": "\x1b[2J\x9b" + "x" * 10**6, "content": "a"}]}])
    for done in (program.run("train", **job), program.run("dataset", "validate", dataset="data.jsonl")):
        assert done.returncode == 2
        assert "line 1" in done.stderr
        assert len(done.stderr) < 2500
        assert not {"\x1b", "\x9b"} & set(done.stderr)
    assert json.loads(program.run("train", **job | {"model": "\x1b[2J"}, json=True).stdout)["error"][
        "message"
    ].isprintable()
