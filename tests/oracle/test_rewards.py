"""GRPO's rewards judge as they say, and a user's program cannot take the run with it."""

import json
import re
import signal
import subprocess
import time

import program
import pytest
from cluster import wait_until
from served import is_running
from stages import job_for, reward_program
from tiny_models import records, write_jsonl


@pytest.fixture
def job(tiny, tmp_path):
    return job_for("grpo", tiny("llama"), tmp_path) | {"device": "cpu", "max_steps": 4, "output": tmp_path / "out"}


def judged(job, tmp_path, reward, **flags):
    """The samples of each step, by a program that weighs nothing."""
    log = tmp_path / "samples.jsonl"
    logger = reward_program(
        tmp_path / "log.py", f"print(json.dumps(samples), file=open({str(log)!r}, 'a'))\nprint('1\\n' * len(samples))"
    )
    program.result("grpo", **job | flags | {"reward": [reward, logger], "reward_weights": "1,0"})
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("kind", ["number", "regex:[a-z] ?[0-9]"])
def test_built_in_checks(job, tmp_path, kind):
    rows = [{"question": row["instruction"], "answer": f"3 and so #### {i % 10}"} for i, row in enumerate(records(40))]
    flags = {"dataset": write_jsonl(tmp_path / "sums.jsonl", rows), "batch_size": 10, "num_generations": 16}
    steps = judged(job, tmp_path, kind, **flags)

    def passes(sample):
        if kind != "number":
            return bool(re.search(kind.removeprefix("regex:"), sample["completion"]))
        numbers = re.findall(r"(?:(?<![\w)])-)?(?:[0-9]+(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)", sample["completion"])
        return bool(numbers) and float(numbers[-1]) == float(sample["record"]["answer"][-1])

    expected = [sum(map(passes, samples)) / len(samples) for samples in steps]
    assert program.metrics(job["output"], "reward") == pytest.approx(expected)
    assert any(expected)


def test_a_record_without_a_number_is_refused_before_training(job, tmp_path):
    job["dataset"] = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": "1", "answer": 1}, {"prompt": "2", "answer": "none"}]
    )
    assert "line 2" in program.refusal("grpo", **job | {"reward": "number"})["message"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What is 1?"},
        {"instruction": "What is 1?", "output": "It is 1."},
        {"prompt": [{"role": "user", "content": "What is 1?"}]},
        {"conversations": [{"role": r, "content": c} for r, c in [("user", "What is 1?"), ("assistant", "1")] * 2]},
    ],
)
def test_prompts_in_any_layout(job, tmp_path, row):
    [samples] = judged(job, tmp_path, "regex:1", dataset=write_jsonl(tmp_path / "rows.jsonl", [row]), max_steps=1)
    assert {sample["prompt"] for sample in samples} == {"<|open|>user\nWhat is 1?<|close|>\n<|open|>assistant\n"}
    assert samples[0]["record"] == row
    assert len({sample["completion"] for sample in samples}) == 3


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("raise KeyError", "ended with status 1"),
        ("import os; os.kill(os.getpid(), 9)", "status 137|signal 9"),
        ("import time; time.sleep(600)", "did not end within 2 s"),
        ("print('fine'); sys.exit()", '"fine"'),
        ("print('NaN\\n' * 6); sys.exit()", "finite number"),
        ("print(1); sys.exit()", "1 rewards for 6 samples"),
        ("print('1\\n' * 10**8)", "printed more than"),
    ],
)
def test_a_failing_program_leaves_a_checkpoint_that_resumes(job, tmp_path, fault, named):
    calls = tmp_path / "calls"
    good = "for s in samples: print(json.dumps({'reward': len(s['completion'])}))"
    counted = f"open({str(calls)!r}, 'a').write('.')\nif open({str(calls)!r}).read() == '...': {fault}\n{good}"
    job |= {"reward": reward_program(tmp_path / "reward.py", counted), "reward_timeout": 2, "save_steps": 0}
    message = program.refusal("grpo", **job)["message"]
    assert re.search(named, message)
    assert "after step 2" in message
    assert program.result("infer", model=job["model"], lora=job["output"], prompt="1", max_tokens=1)

    program.result("grpo", **job, resume=True)
    program.result("grpo", **job | {"output": tmp_path / "whole"})
    weights = "adapter_model.safetensors"
    assert (job["output"] / weights).read_bytes() == (tmp_path / "whole" / weights).read_bytes()


def test_a_script_with_spaces_in_its_name_that_reads_nothing(job, tmp_path):
    script = tmp_path / "my reward; $x"
    script.write_text("#!/bin/sh\nseq 6\n")
    assert "status 126" in program.refusal("grpo", **job | {"reward": f"exec:{script}"})["message"]
    script.chmod(0o755)
    program.result("grpo", **job | {"reward": f"exec:{script}"})
    assert program.metrics(job["output"], "reward") == pytest.approx([3.5] * 4)


def test_a_signal_ends_the_program_and_what_it_started(job, tmp_path):
    noted = tmp_path / "pid"
    line = program.command("grpo", **job | {"reward": f"exec:sleep 600 & echo $! > {noted}; wait"})
    with subprocess.Popen(line) as process:
        while not (noted.exists() and noted.read_text()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    wait_until(lambda: not is_running(int(noted.read_text())), 30)
