"""Ranks that share each step train as one process does."""

import json
import signal
import subprocess

import program
import pytest
import stages
import torch
from cluster import MPIEXEC, write_hostfile
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("processes")


@pytest.fixture
def job(tiny, dataset):
    """The last step of an epoch has two records, so a third rank then has none."""
    own = {"model": tiny("llama"), "dataset": dataset, "eval_dataset": dataset, "device": "cpu", "dtype": "float32"}
    return own | {"batch_size": 7, "epochs": 2, "learning_rate": 1e-3, "logging_steps": 1, "threads": 1}


def assert_same_run(output, expected):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert program.metrics(output, key) == pytest.approx(program.metrics(expected, key), rel=1e-4), key
    [name] = [file.name for file in expected.glob("*.safetensors")]
    ours, theirs = (torch.cat([t.flatten() for t in load_file(run / name).values()]) for run in (output, expected))
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, {"lora_dropout": 0.1}),
        (2, {"fine_tune_type": "full"}),
        (3, {"fine_tune_type": "full", "gradient_checkpointing": True, "model": "qwen3"}),
        (2, {"model": "qwen3_next", "fine_tune_type": "full"}),
        (2, {"model": "glm_moe_dsa", "target_modules": "all-linear"}),
        (3, {"model": "qwen3_moe", "fine_tune_type": "full", "set": ["lambda_balance=0.1", "micro_tokens=128"]}),
    ],
)
def test_the_losses_and_weights_of_one_process(job, tiny, tmp_path, device, ranks, flags):
    job |= flags | {"model": tiny(flags.get("model", "llama"))}
    one = program.result("train", **job, output=tmp_path / "one")
    job["device"] = "auto" if device == "cuda" else "cpu"
    several = program.result("train", **job, output=tmp_path / "several", ranks=ranks)
    assert several["tokens"] == one["tokens"]
    assert_same_run(tmp_path / "several", tmp_path / "one")


@pytest.mark.parametrize("stage", ["pretrain", "dpo", "orpo", "distill"])
def test_other_stages(tiny, tmp_path, stage):
    job = stages.job_for(stage, tiny("llama"), tmp_path, teacher=tiny("qwen3"))
    job |= {"batch_size": 5, "max_steps": 6, "dtype": "float32", "device": "cpu", "threads": 1}
    program.result(stage, **job, output=tmp_path / "two", ranks=2)
    program.result(stage, **job, output=tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(job, tmp_path, kind):
    job |= {"fine_tune_type": kind, "lr_schedule": "constant", "epochs": None, "eval_dataset": None}
    program.result("train", **job, max_steps=12, output=tmp_path / "unbroken")
    for steps, ranks in [(3, 2), (6, 3), (9, 1), (12, 2)]:
        program.result("train", **job, max_steps=steps, ranks=ranks, output=tmp_path / "resumed", resume=True)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize("own_launcher", [False, True])
def test_a_stop_signal_saves_and_the_rest_has_the_same_bits(job, tmp_path, own_launcher):
    def line(output):
        words = program.command("train", **job | {"epochs": 60}, output=tmp_path / output, resume=True, json=True)
        return [MPIEXEC, "-n", "2", *words] if own_launcher else [*words, "--ranks", "2"]

    with subprocess.Popen(line("stopped"), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("step 3/"))
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=60)
    assert "which is saved in" in json.loads(output)["error"]["message"]
    assert own_launcher or process.returncode == 130
    for output in ("stopped", "unbroken"):
        subprocess.run(line(output), check=True, capture_output=True, timeout=600)
    stopped, unbroken = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("stopped", "unbroken"))
    assert stopped == unbroken


def test_across_hosts_and_a_delayed_link(job, network, tmp_path):
    hostfile = write_hostfile(tmp_path / "hosts", network(2, delays={1: 0.01}).hosts)
    program.result("train", **job, output=tmp_path / "one")
    program.result("train", **job, output=tmp_path / "two", hostfile=hostfile)
    assert_same_run(tmp_path / "two", tmp_path / "one")
