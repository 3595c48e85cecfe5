"""The Python module, and the examples of both libraries."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import program
import pytest
import reference
import torch
from safetensors.torch import load_file
from tiny_models import records, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples/library"
sys.path.insert(0, str(program.BUILD / "python"))
ferrule = pytest.importorskip("ferrule", reason="this build has no Python module")

QUESTION = [{"role": "user", "content": "What is 3 plus 4?"}]


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(program.BUILD / "python")}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True)


def example(name, *arguments, status=0):
    line = [program.BUILD / "bin" / f"example_{name}", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout


def test_generates_what_transformers_does(tiny, device):
    pieces = []
    with ferrule.load(tiny("qwen3"), dtype=torch.float32, device_map={"": device}) as model:
        reply = model.generate(QUESTION, max_new_tokens=12, temperature=0, on_text=pieces.append)
        with ThreadPoolExecutor(3) as pool:
            drawn = [*pool.map(lambda seed: model.generate("Adding", max_new_tokens=8, seed=seed).token_ids, [1, 2, 1])]
    assert drawn[0] == drawn[2] != drawn[1]
    assert "".join(pieces) == reply.text
    assert (
        reply.prompt_ids
        == reference.examples(tiny("qwen3"), [{"instruction": QUESTION[0]["content"], "output": ""}])[0][0]
    )
    theirs = reference.log_probs(reference.load(tiny("qwen3")), reply.prompt_ids, reply.token_ids)
    assert reply.token_ids == theirs.argmax(-1).tolist()
    assert reply.log_probs == pytest.approx(reference.picked(theirs, reply.token_ids).tolist(), abs=1e-4)
    with pytest.raises(ferrule.InputError, match="closed"):
        model.generate("a")


def test_errors_are_exceptions(tiny, tmp_path):
    with pytest.raises(ferrule.DoesNotFitError) as refused:
        ferrule.load(tiny("qwen3"), device_map="cpu", max_memory={"cpu": "10MiB"})
    assert refused.value.needed_bytes > refused.value.available_bytes == 10 * 2**20
    with pytest.raises(ValueError, match=r"config\.json"):
        ferrule.load(tmp_path)
    with pytest.raises(ferrule.InputError, match="single modules"):
        ferrule.load(tiny("qwen3"), device_map={"lm_head": "cpu"})
    model = ferrule.load(tiny("qwen3"), device_map="cpu")
    with pytest.raises(ZeroDivisionError):
        model.generate("Adding", on_text=lambda _: 1 / 0)
    assert len(model.generate("Adding", max_new_tokens=2, temperature=0).token_ids) == 2

    for rows, settings, message in [
        ([*records(1), {"instruction": "a"}], {}, "record 2 of the data set: 'output' is missing"),
        ([{"text": {1}}], {}, "record 1 of the data set is not plain JSON"),
        ({"train": records(1)}, {}, "not a mapping of train"),
        (records(1), {"shuffle": False}, "--shuffle"),
        (records(1), {"lora_r": 0}, "--lora-r 0: it must be at least 1"),
    ]:
        with pytest.raises(ferrule.InputError, match=message):
            ferrule.train(tiny("qwen3"), rows, output=tmp_path / "run", **settings)


def test_trains_as_the_command_does(tiny, dataset, tmp_path):
    from datasets import Dataset

    settings = {"max_steps": 3, "batch_size": 2, "lora_r": 4, "use_rslora": True, "no_shuffle": False}
    job = {"model": tiny("qwen3"), "dataset": dataset, "eval_dataset": dataset, "target_modules": "q_proj,up_proj"}
    theirs = program.result("train", **job, **settings, output=tmp_path / "command", device="cpu")
    seen = []
    result = ferrule.train(
        tiny("qwen3"),
        Dataset.from_list(records(30)),
        eval_dataset=dataset,
        output=tmp_path / "module",
        device_map="cpu",
        on_step=seen.append,
        target_modules=["q_proj", "up_proj"],
        **settings,
    )
    assert (result.steps, result.loss, result.eval_loss) == (3, theirs["loss"], theirs["eval_loss"])
    assert [(now.step, now.share) for now in seen] == [(1, 1 / 3), (2, 2 / 3), (3, 1)]
    adapters = [(tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("command", "module")]
    assert adapters[0] == adapters[1]


def test_a_list_of_paths_is_joined(tiny, tmp_path):
    paths = [write_jsonl(tmp_path / "a,1.jsonl", records(2)), str(write_jsonl(tmp_path / "b.jsonl", records(3)))]
    assert ferrule.train(tiny("qwen3"), paths, output=tmp_path / "out", device_map="cpu").steps == 5
    with pytest.raises(ferrule.InputError, match="not both"):
        ferrule.train(tiny("qwen3"), [*paths, *records(1)], output=tmp_path / "mixed")


def test_a_reward_function_is_called_as_in_trl(tiny, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": row["instruction"]}], "level": 7} for row in records(4)]
    settings = {
        "max_steps": 2,
        "batch_size": 2,
        "num_generations": 3,
        "max_completion_length": 12,
        "learning_rate": 1e-3,
    }
    job = {"model": tiny("qwen3"), "dataset": write_jsonl(tmp_path / "a.jsonl", rows), "device": "cpu"}
    program.result("grpo", **job, **settings, reward="regex:[0-9]", output=tmp_path / "command")

    def has_digit(prompts, completions, completion_ids, level):
        assert len(completion_ids) == 6
        assert all({"prompt": prompt, "level": own} in rows for prompt, own in zip(prompts, level, strict=True))
        return [1 if set(turns[0]["content"]) & set("0123456789") else None for turns in completions]

    def train(reward):
        return ferrule.train(
            tiny("qwen3"),
            rows,
            stage="grpo",
            reward_funcs=reward,
            output=tmp_path / "module",
            device_map="cpu",
            resume=True,
            **settings,
        )

    with pytest.raises(KeyError):
        train(lambda **arguments: arguments["answer"])
    with pytest.raises(ferrule.InputError, match="must be finite"):
        train(lambda **_: [float("nan")] * 6)
    train([has_digit])
    ours, theirs = (load_file(tmp_path / run / "adapter_model.safetensors") for run in ("module", "command"))
    assert any(value.any() for name, value in ours.items() if "lora_B" in name)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_ctrl_c_saves_the_run(tiny, dataset, tmp_path):
    # No Python code runs during the steps, so only the module can notice the signal.
    code = """if True:
        import ferrule, os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.dup2(1, 2)
        model, data, output = sys.argv[1:]
        try:
            ferrule.train(model, data, eval_dataset=data, eval_steps=2, output=output, max_steps=10**6, save_steps=0)
        except KeyboardInterrupt:
            sys.exit(7)"""
    with python("-c", code, tiny("qwen3"), dataset, tmp_path / "run") as process:
        try:
            assert any(line.startswith("Step 2: validation") for line in process.stdout)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 7
    reached = json.loads((tmp_path / "run/.result.json").read_text())["step"]
    assert reached >= 2
    assert (tmp_path / f"run/checkpoints/step_{reached}/state.json").exists()


def test_the_custom_loss_has_pytorchs_gradient(tiny, tmp_path):
    rows = records(4)
    job = {"model": tiny("qwen3"), "dataset": write_jsonl(tmp_path / "a.jsonl", rows), "output": tmp_path / "run"}
    flags = program.command(**job, device="cpu", fine_tune_type="full", batch_size=4, max_grad_norm=0)[1:]
    example("custom_loss", *flags)

    model = reference.load(tiny("qwen3")).requires_grad_()
    scores = []
    for prompt, answer in reference.examples(tiny("qwen3"), rows):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        scores.append(reference.picked(logits.log_softmax(-1), answer))
    loss = -((1 - torch.cat(scores).exp()) ** 2 * torch.cat(scores)).mean()
    loss.backward()
    assert program.metrics(tmp_path / "run") == pytest.approx([loss.item()], rel=1e-5)
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert program.metrics(tmp_path / "run", "grad_norm") == pytest.approx([norm], rel=1e-4)


def test_the_examples_on_the_real_model(real_model, tmp_path):
    if "FERRULE_REAL_MODEL" in os.environ:
        pytest.skip("the answers are those of the whole model")
    answer = example("stream", real_model, "2GiB", "What is the capital of France? Say more.")
    assert "Paris" in answer
    assert answer.endswith("cancelled]\n")
    example("stream", real_model, "20MiB", "Hello", status=3)
    assert example("fine_tune", real_model, tmp_path / "fact").endswith("Under the blue flowerpot.\n")
    with python(EXAMPLES / "short_answers.py", real_model, tmp_path / "short") as process:
        printed = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    assert printed.startswith("step 1\nstep 2\n")
    assert "oal" in printed
