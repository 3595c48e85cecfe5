"""Whatever stops a run, nothing is lost and nothing changes."""

import json
import random
import resource
import signal
import subprocess
import time

import program
import pytest

WEIGHTS = "adapter_model.safetensors"
STEPS = 120


@pytest.fixture
def job(tiny, dataset):
    return {
        "model": tiny("qwen3"),
        "dataset": dataset,
        "eval_dataset": dataset,
        "device": "cpu",
        "dtype": "bfloat16",
        "batch_size": 2,
        "max_steps": STEPS,
        "lora_dropout": 0.1,
        "logging_steps": 1,
        "eval_steps": 20,
        "save_steps": 3,
    }


def start_and_wait(job, output, steps):
    """A resumed run that has logged that many steps more."""
    process = subprocess.Popen(
        program.command("train", **job, output=output, resume=True), stderr=subprocess.PIPE, text=True
    )
    for line in process.stderr:
        steps -= line.startswith("step ")
        if steps == 0:
            break
    return process


def assert_resumes_to_an_unbroken_run(job, output):
    unbroken = output.parent / "unbroken"
    program.result("train", **job, output=unbroken)
    assert program.result("train", **job, output=output, resume=True)["steps"] == job["max_steps"]
    assert program.metrics(output, "step") == program.metrics(unbroken, "step")
    for key in ("loss", "eval_loss"):
        tolerance = 0 if job["device"] == "cpu" else 1e-3
        assert program.metrics(output, key) == pytest.approx(program.metrics(unbroken, key), abs=tolerance, rel=0)
    if job["device"] == "cpu":
        weights = "model.safetensors" if "fine_tune_type" in job else WEIGHTS
        assert (output / weights).read_bytes() == (unbroken / weights).read_bytes()


@pytest.mark.parametrize("changes", [{}, {"fine_tune_type": "full", "lora_dropout": None}], ids=["lora", "full"])
def test_kill_at_any_moment(job, tmp_path, device, changes):
    job |= {**changes, "device": device}
    draw = random.Random(0)
    for _ in range(15 if device == "cpu" else 4):
        with start_and_wait(job, tmp_path / "out", draw.randint(1, 7)) as process:
            time.sleep(draw.uniform(0, 0.01))
            process.kill()
    assert_resumes_to_an_unbroken_run(job, tmp_path / "out")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_exits(job, tmp_path, device, stop):
    job |= {"device": device, "save_steps": 0, "lr_schedule": "constant"}
    output = tmp_path / "out"
    with start_and_wait(job | {"max_steps": 10**6}, output, 5) as process:
        process.send_signal(stop)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130
    reached = program.metrics(output, "step")[-1]
    assert (output / "checkpoints" / f"step_{reached}" / WEIGHTS).read_bytes() == (output / WEIGHTS).read_bytes()
    assert_resumes_to_an_unbroken_run(job | {"max_steps": reached + 5}, output)


def test_a_result_that_cannot_be_written_leaves_the_last_checkpoint_whole(job, tmp_path):
    job |= {"lr_schedule": "constant", "max_steps": 40}
    output = tmp_path / "out"
    program.result("train", **job | {"max_steps": 20}, output=output)
    before = (output / WEIGHTS).read_bytes()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))

    message = program.refusal("train", **job, output=output, resume=True, preexec_fn=limit_files, status=1)["message"]
    assert "step_20 is whole" in message
    assert (output / WEIGHTS).read_bytes() == before
    assert {path.name for path in (output / "checkpoints").iterdir()} == {"step_15", "step_18", "step_20"}
    assert_resumes_to_an_unbroken_run(job, output)


def test_a_run_is_neither_overwritten_nor_changed_unasked(job, tmp_path, tiny):
    job |= {"max_steps": 4, "output": tmp_path / "out"}
    program.result("train", **job)
    adapter = (job["output"] / WEIGHTS).read_bytes()
    assert "--overwrite" in program.refusal("train", **job)["message"]

    shorter = tmp_path / "shorter.jsonl"
    shorter.write_text(job["dataset"].read_text().partition("\n")[2])
    other_model = tiny("qwen3", initializer_range=0.05)
    changes = {"learning_rate": 0.5, "seed": 7, "lora_r": 4, "max_steps": 9, "dataset": shorter, "model": other_model}
    for name, value in changes.items():
        message = program.refusal("train", **job | {name: value}, resume=True)["message"]
        assert "--" + name.replace("_", "-") in message
    assert "starts from" in program.refusal("train", **job, lora=job["output"], overwrite=True)["message"]
    program.refusal("train", **job, overwrite=True, max_memory="1MiB", status=3)
    assert (job["output"] / WEIGHTS).read_bytes() == adapter

    assert program.result("train", **job, resume=True, threads=1, max_memory="2GiB")["steps"] == 4
    (job["output"] / "notes.txt").write_text("mine")
    program.result("train", **job | {"max_steps": 2}, overwrite=True)
    assert [path.name for path in (job["output"] / "checkpoints").iterdir()] == ["step_2"]
    assert (job["output"] / "notes.txt").exists()


def test_two_processes_cannot_share_an_output(job, tmp_path):
    job |= {"max_steps": 10**6, "save_steps": 0}
    with start_and_wait(job, tmp_path, 1) as process:
        try:
            assert "another process" in program.refusal("train", **job, output=tmp_path, resume=True)["message"]
        finally:
            process.kill()


@pytest.mark.parametrize("name", [WEIGHTS, "optimizer.safetensors", "state.json"])
def test_a_cut_checkpoint_is_named(job, tmp_path, name):
    job |= {"max_steps": 4, "output": tmp_path}
    program.result("train", **job)
    damaged = tmp_path / "checkpoints" / "step_4" / name
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert str(damaged) in program.refusal("train", **job, resume=True)["message"]


def test_a_checkpoint_of_a_later_format_is_refused(job, tmp_path):
    job |= {"max_steps": 1, "output": tmp_path}
    program.result("train", **job)
    state = tmp_path / "checkpoints" / "step_1" / "state.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format_version": 3}))
    assert "upgrade" in program.refusal("train", **job, resume=True)["message"]
