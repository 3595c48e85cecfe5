"""The real lm-eval scores a multiple-choice task through our server as it does through transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from serving import PATIENCE, Server
from tiny_models import write_jsonl

pytestmark = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="lm-eval is large; ./run test --long")

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PYTHON = Path(os.environ.get("FERRULE_CACHE", USER_CACHE / "ferrule")) / "harness/bin/python"


def write_task(folder):
    rows = [
        {"question": f"What is {a} plus {b}?", "choices": [str(a + b), f"It is {a}.", "café 🙂", "7"], "label": a % 4}
        for a in range(3, 9)
        for b in (5, 40)
    ]
    folder.mkdir()
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(folder / "sums.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))
    return folder


def evaluate(tasks, output, kind, settings, *flags):
    """The metrics, and each choice's log-likelihood and whether it is the greedy answer."""
    line = [PYTHON, "-m", "lm_eval", "--model", kind, "--model_args", settings, "--tasks", "sums", *flags]
    line += ["--include_path", tasks, "--output_path", output, "--log_samples", "--batch_size", "5"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(output / "home"), "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(line, capture_output=True, text=True, env=env, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr[-3000:]
    metrics = json.loads(next(output.rglob("results_*.json")).read_text())["results"]["sums"]
    samples = [json.loads(row) for row in next(output.rglob("samples_sums_*.jsonl")).read_text().splitlines()]
    choices = [choice for sample in samples for choice in sample["filtered_resps"]]
    return (
        (metrics["acc,none"], metrics["acc_norm,none"]),
        [float(one[0]) for one in choices],
        [one[1] for one in choices],
    )


def test_multiple_choice(tiny, tmp_path):
    model, tasks = tiny("qwen3"), write_task(tmp_path / "tasks")
    theirs = evaluate(tasks, tmp_path / "theirs", "hf", f"pretrained={model},dtype=float32", "--device", "cpu")
    with Server(tmp_path, "--model", model, "--device", "cpu") as server:
        settings = f"model={model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        ours = evaluate(tasks, tmp_path / "ours", "local-completions", settings)
    assert len(ours[1]) == 48
    assert ours == (theirs[0], pytest.approx(theirs[1], abs=1e-4), theirs[2])
