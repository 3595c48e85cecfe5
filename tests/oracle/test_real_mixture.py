"""IBM's Granite 3.1 1B-A400M, a mixture of experts with trained weights."""

import os
from pathlib import Path

import program
import pytest
import reference
from test_models import assert_agrees, generate
from test_training import first_gradients
from tiny_models import records, write_jsonl

pytestmark = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="a download of 2.5 GiB; ./run test --long")

QUESTIONS = [
    "Name three rivers of Europe, and the seas that they flow into.",
    "Write a Python function that tests whether a number is prime.",
    "A train goes 180 km in 2.5 hours. How far does it get in 4 hours? Explain each step.",
]


@pytest.fixture(scope="module")
def granite():
    return Path(program.result("download", "ibm-granite/granite-3.1-1b-a400m-instruct")["path"])


def test_it_agrees_with_transformers(granite, device):
    assert_agrees(generate(granite, device, prompt=QUESTIONS[0], chat=True), reference.load(granite), 1e-3)


def test_its_gradients_agree_with_peft(granite, dataset, tmp_path, device):
    targets = {"target_modules": reference.PROJECTIONS[:4], "target_parameters": ["router.weight"]}
    adapter = reference.make_adapter(granite, tmp_path / "start", **targets)
    ours = first_gradients(granite, dataset, tmp_path / "out", device, lora=adapter, batch_size=2)
    theirs = reference.gradients(reference.load(granite, adapter=adapter), reference.examples(granite, records(2)))
    print("relative error", reference.relative_error(ours, theirs))
    assert reference.relative_error(ours, theirs) < 1e-4


def test_fine_tuning_lowers_the_validation_loss(granite, tmp_path, device):
    held_out = write_jsonl(tmp_path / "val.jsonl", records(8, seed=1))
    job = {"model": granite, "device": device}
    before = program.result("eval", **job, dataset=held_out)["loss"]
    data = {"dataset": write_jsonl(tmp_path / "train.jsonl", records(24)), "eval_dataset": held_out}
    program.result("train", **job, **data, output=tmp_path / "out", batch_size=2, eval_steps=4, learning_rate=1e-4)
    losses = [before, *program.metrics(tmp_path / "out", "eval_loss")]
    print("validation loss", losses)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < before / 2


def test_four_bits_with_half_the_experts_paged(granite, tmp_path):
    program.result("convert", model=granite, output=tmp_path / "4bit", quantize="affine4")
    expert_bytes = 24 * 32 * 3 * 512 * 1024 * 4.5 / 8
    for question in QUESTIONS:
        job = {"model": tmp_path / "4bit", "device": "cpu", "chat": True, "prompt": question}
        job |= {"max_tokens": 96, "temperature": 0, "ignore_eos": True}
        resident = program.result("infer", **job)
        job["max_memory"] = int(sum(program.result("plan", "infer", **job)["parts"]["cpu"].values()) - expert_bytes / 2)
        paged = program.result("infer", **job)
        assert (paged["token_ids"], paged["logprobs"]) == (resident["token_ids"], resident["logprobs"])
        figures = paged["experts_per_token"]
        print(figures, "tokens/s:", paged["decode_tokens_per_s"], "resident:", resident["decode_tokens_per_s"])
        assert figures["device_hits"] + figures["disk_misses"] == pytest.approx(24 * 8)
        # Routing without favourites would find half of them.
        assert figures["device_hits"] > figures["disk_misses"] > 0
