"""An adapter knows its base and that base's quantization, and fusing keeps its update."""

import json
import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from safetensors.torch import load_file, save_file
from serving import Server

ASK = {"prompt": "What is 2 plus 3?", "max_tokens": 4, "temperature": 0}
QUANTIZATIONS = {"plain": {}, "nf4": {"quantization": "nf4"}, "affine3": {"quantize": "affine3"}}


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def runs(base, dataset, tmp_path_factory):
    """An adapter for each of QUANTIZATIONS."""
    folder = tmp_path_factory.mktemp("runs")
    job = {"model": base, "dataset": dataset, "eval_dataset": dataset, "max_steps": 4, "learning_rate": 3e-3}
    for name, flags in QUANTIZATIONS.items():
        program.result("train", **job, **flags, warmup_steps=0, device="cpu", output=folder / name)
    return folder


def loss(dataset, **flags):
    return program.result("eval", dataset=dataset, device="cpu", **flags)["loss"]


def changed(model, folder, share, ending):
    """As further training leaves it: the tensors of that ending move by that share."""
    shutil.copytree(model, folder)
    torch.manual_seed(3)
    weights = weights_of(model)
    for name in [name for name in weights if name.endswith(ending)]:
        weights[name] += share * weights[name].square().mean().sqrt() * torch.randn_like(weights[name])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", ["nf4", "affine3"])
def test_the_quantization_of_training_is_the_default(base, runs, dataset, tmp_path, name):
    trained, adapter = program.metrics(runs / name, "eval_loss")[-1], runs / name
    assert loss(dataset, model=base, lora=adapter) == pytest.approx(trained, abs=1e-5)
    program.result("fuse", model=base, lora=adapter, output=tmp_path / "fused")
    assert loss(dataset, model=tmp_path / "fused") == pytest.approx(trained, abs=1e-4)
    job = {"dataset": dataset, "eval_dataset": dataset, "max_steps": 1, "learning_rate": 1e-12, "device": "cpu"}
    program.result("train", model=base, lora=adapter, **job, output=tmp_path / "more")
    assert loss(dataset, model=base, lora=tmp_path / "more") == pytest.approx(trained, abs=1e-4)

    theirs = reference.load(base, adapter=adapter)
    ours = program.result("infer", model=base, lora=adapter, quantize="none", **ASK)
    expected = reference.picked(reference.log_probs(theirs, ours["prompt_ids"], ours["token_ids"]), ours["token_ids"])
    assert ours["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert abs(loss(dataset, model=base, lora=adapter, quantize="none") - trained) > 1e-3
    program.result("fuse", model=base, lora=adapter, quantize="none", output=tmp_path / "as-stored")
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "as-stored")), logits_of(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("quantize", "workers"), [(None, 3), ("none", 1)])
def test_the_server_gives_each_adapter_its_quantization(base, runs, tmp_path, quantize, workers):
    flags = ["--model", base, "--model-dir", runs, "--device", "cpu", *(["--quantize", quantize] if quantize else [])]
    with Server(tmp_path, *flags) as server:
        for name in QUANTIZATIONS:
            expected = program.result("infer", model=base, lora=runs / name, quantize=quantize, device="cpu", **ASK)
            [choice] = server.post("/v1/completions", {"model": name, "logprobs": 0, **ASK}).json["choices"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
        assert len(server.worker_pids()) == workers


@pytest.mark.parametrize(
    "steps",
    [
        [{"dtype": "bfloat16", "max_shard_size": "50KB"}, {"dtype": "float32"}],
        [{"dtype": "float16"}, {"dtype": "bfloat16"}],
        [{"quantize": "affine8", "dtype": "bfloat16"}, {"quantize": "none"}],
        [{"quantize": "affine4"}, {"quantize": "none"}, {"quantize": "mxfp8"}],
        [{"quantize": "affine2"}],
        [{"quantize": "nvfp4"}, {"format": "hf"}],
    ],
    ids=lambda steps: "-".join(str(next(iter(step.values()))) for step in steps),
)
def test_the_same_base_in_another_format_is_accepted(base, runs, dataset, tmp_path, steps):
    model = base
    for index, flags in enumerate(steps):
        model = program.result("convert", model=model, output=tmp_path / str(index), **flags)["path"]
        program.result("infer", model=model, lora=runs / "plain", **ASK)
    program.result("train", model=model, dataset=dataset, max_steps=1, output=tmp_path / "back")
    program.result("infer", model=base, lora=tmp_path / "back", **ASK)


@pytest.mark.parametrize(
    ("share", "ending", "flags"),
    [
        (0.002, "proj.weight", {}),
        (0.01, "v_proj.weight", {"dtype": "bfloat16"}),
        (0.1, "proj.weight", {"quantize": "affine8"}),
        (0.01, "weight", {"quantize": "affine4"}),
        (2, "proj.weight", {"quantize": "affine3"}),
    ],
)
def test_a_further_trained_base_is_refused(base, runs, tmp_path, share, ending, flags):
    program.result("convert", model=changed(base, tmp_path / "new", share, ending), output=tmp_path / "other", **flags)
    job = {"model": tmp_path / "other", "lora": runs / "plain", **ASK}
    assert "trained on another base" in program.refusal("infer", **job)["message"]
    program.result("infer", **job, allow_other_base=True)


def test_every_command_refuses_another_base(base, runs, dataset, tmp_path):
    other = changed(base, tmp_path / "models" / base.name, 0.01, "weight")
    program.result("convert", lora=runs / "plain", format="mlx-adapter", dtype="bfloat16", output=tmp_path / "mlx")
    out, job = tmp_path / "out", {"model": other, "lora": tmp_path / "mlx"}
    for command, flags in {
        "eval": {"dataset": dataset},
        "train": {"dataset": dataset, "output": out},
        "fuse": {"output": out},
        "convert": {"output": out, "format": "peft"},
        "serve": {"port": 0, "base_path": tmp_path / "server"},
    }.items():
        assert "--allow-other-base" in program.refusal(command, **job, **flags)["message"], command
    assert not out.exists()

    shutil.copytree(runs / "plain", tmp_path / "models/tuned")
    for flags, status in (([], 400), (["--allow-other-base"], 200)):
        with Server(tmp_path, "--model-dir", tmp_path / "models", *flags) as server:
            reply = server.post("/v1/completions", {"model": "tuned", **ASK})
            assert (reply.status, b"another base" in reply.body) == (status, status == 400)


def test_a_split_model_checks_the_base_and_takes_the_quantization(base, runs, tmp_path, processes):
    job = {"lora": runs / "nf4", "device": "cpu", **ASK}
    expected = program.result("infer", model=base, **job)["logprobs"]
    assert program.result("infer", model=base, **job, ranks=2)["logprobs"] == pytest.approx(expected, abs=1e-4)
    other = changed(base, tmp_path / "other", 0.01, "weight")
    assert "another base" in program.refusal("infer", model=other, **job, ranks=2)["message"]


def test_an_adapter_is_not_applied_twice(base, dataset, tmp_path):
    adapter = reference.make_adapter(base, tmp_path / "adapter")
    program.result("fuse", model=base, lora=adapter, output=tmp_path / "fused")
    program.result("convert", model=tmp_path / "fused", quantize="affine4", output=tmp_path / "small")
    program.result("convert", lora=adapter, format="mlx-adapter", dtype="bfloat16", output=tmp_path / "mlx")
    job = {"model": tmp_path / "fused", "lora": adapter}
    for message in (
        program.refusal("eval", **job, dataset=dataset)["message"],
        program.refusal("fuse", **job, output=tmp_path / "twice")["message"],
        program.refusal("infer", model=tmp_path / "small", lora=tmp_path / "mlx", **ASK)["message"],
    ):
        assert "already fused" in message
    program.result("infer", **job, allow_other_base=True, **ASK)

    second = reference.make_adapter(base, tmp_path / "second", r=4)
    program.result("fuse", model=tmp_path / "fused", lora=second, output=tmp_path / "both")
    for lora in (adapter, second):
        assert "already fused" in program.refusal("infer", model=tmp_path / "both", lora=lora, **ASK)["message"]


def test_a_newer_record_is_refused_by_name(base, runs, tmp_path):
    file = shutil.copytree(runs / "plain", tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(load_file(file), file, {"ferrule": json.dumps({"format_version": 2})})
    assert "a newer Ferrule" in program.refusal("infer", model=base, lora=file.parent, **ASK)["message"]


def test_fuse_writes_a_type_that_holds_the_update(tiny, tmp_path):
    base = tiny("qwen3", dtype=torch.bfloat16)
    large = reference.make_adapter(base, tmp_path / "large")
    assert program.result("fuse", model=base, lora=large, output=tmp_path / "same")["matrices"] == {"bfloat16": 15}

    job = {"model": base, "lora": reference.make_adapter(base, tmp_path / "small", lora_alpha=0.01)}
    result = program.result("fuse", **job, output=tmp_path / "wide")
    assert (result["matrices"], result["update_lost"] < 0.01) == ({"float32": 15}, True)
    before, after = logits_of(reference.load(base)), logits_of(reference.load(base, adapter=job["lora"]))
    assert (logits_of(reference.load(tmp_path / "wide", "auto")) - after).norm() < 0.05 * (before - after).norm()
    assert program.result("fuse", **job, output=tmp_path / "wide.gguf")["matrices"] == {"float32": 15}

    for flags in ({"dtype": "bfloat16"}, {"quantize": "affine4"}, {"quantize": "q8_0"}):
        message = program.refusal("fuse", **job, **flags, output=tmp_path / "new/lossy")["message"]
        assert not (tmp_path / "new").exists()
        forced = program.result("fuse", **job, **flags, force=True, output=tmp_path / next(iter(flags.values())))
        assert forced["update_lost"] > 0.5
        assert f"lose {forced['update_lost']:.0%}" in message
