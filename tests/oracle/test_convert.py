"""convert and fuse against transformers and PEFT, and what they leave behind when they cannot finish."""

import json
import resource
import shutil
import signal
import subprocess
import time

import program
import pytest
import reference
import torch
from conversions import edit_config, logits_of, weights_of
from safetensors.torch import load_file, save_file

MIXED = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {"down_proj": 5},
    "use_rslora": True,
}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_only(model, folder, **changes):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    return edit_config(folder, **changes)


@pytest.mark.parametrize(("name", "dtype"), [("llama-odd", "float16"), ("qwen3", "bfloat16"), ("qwen2", "float32")])
def test_transformers_reads_shards_of_another_dtype(tiny, tmp_path, name, dtype):
    result = program.result("convert", model=tiny(name), output=tmp_path, dtype=dtype, max_shard_size="5KB")
    assert (result["format"], result["bytes"]) == ("hf", sum(map(len, files_of(tmp_path).values())))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    ours, theirs = reference.load(tmp_path, "auto"), reference.load(tiny(name), getattr(torch, dtype))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for companion in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / companion).read_bytes() == (tiny(name) / companion).read_bytes()


def test_block_fp8_decodes_as_in_torch(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3", hidden_size=320, intermediate_size=200), tmp_path / "fp8")
    stored, expected = weights_of(source), weights_of(source)
    for name in [name for name in stored if name.endswith("proj.weight")]:
        rows, cols = stored[name].shape
        scales = torch.rand(-(-rows // 128), -(-cols // 128)) / 500 + 0.002
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
        stored[name], stored[name + "_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        expected[name] = stored[name].float() * spread
    save_file(stored, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert program.result("convert", model=source, output=tmp_path / "plain", dtype="float32")["format"] == "hf"
    torch.testing.assert_close(
        reference.load(tmp_path / "plain").model.state_dict(prefix="model."), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_of_a_tied_model_is_kept_only_if_it_differs(tiny, tmp_path, differs):
    source = shutil.copytree(tiny("qwen3"), tmp_path / "source")
    weights = weights_of(source)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] += differs
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    program.result("convert", model=source, output=tmp_path / "out")
    assert ("lm_head.weight" in weights_of(tmp_path / "out")) == differs
    assert torch.equal(reference.load(tmp_path / "out").lm_head.weight, weights["lm_head.weight"])


@pytest.mark.parametrize(("name", "settings"), [("llama-odd", {}), ("qwen3", MIXED)])
def test_fused_equals_base_and_adapter(tiny, tmp_path, name, settings):
    adapter = reference.make_adapter(tiny(name), tmp_path / "adapter", **settings)
    result = program.result("fuse", model=tiny(name), lora=adapter, output=tmp_path / "fused")
    assert result["update_lost"] < 1e-5
    expected = logits_of(reference.load(tiny(name), adapter=adapter))
    torch.testing.assert_close(logits_of(reference.load(tmp_path / "fused")), expected, rtol=0, atol=1e-4)
    assert (logits_of(reference.load(tiny(name))) - expected).abs().max() > 0.01


@pytest.mark.parametrize(("alpha", "chosen"), [(16, "affine8"), (0.05, "float32")])
def test_fusing_into_a_quantized_base_keeps_the_update_or_measures_the_loss(tiny, tmp_path, alpha, chosen):
    base, targets = tmp_path / "base", ["q_proj", "up_proj"]
    program.result("convert", model=tiny("qwen3"), output=base, quantize="affine4")
    adapter = reference.make_adapter(tiny("qwen3"), tmp_path / "adapter", target_modules=targets, lora_alpha=alpha)
    lora = load_file(adapter / "adapter_model.safetensors")
    updates = {
        name.removeprefix("base_model.model.").replace(".lora_A", ""): alpha / 8 * lora[name.replace("_A", "_B")] @ a
        for name, a in lora.items()
        if "lora_A" in name
    }

    def decoded(folder):
        program.result("convert", model=folder, output=tmp_path / "plain", format="hf", overwrite=True)
        weights = weights_of(tmp_path / "plain")
        return torch.cat([weights[name].flatten() for name in updates]).double()

    def fuse(**flags):
        done = program.run(
            "fuse", model=base, lora=adapter, output=tmp_path / "out", overwrite=True, json=True, **flags
        )
        result, change = json.loads(done.stdout), decoded(tmp_path / "out") - decoded(base)
        update = torch.cat([update.flatten() for update in updates.values()]).double()
        noise = (change - update).norm() / update.norm()
        lost = (1 - change @ update / (update @ update)).abs() + 3 * noise / len(update) ** 0.5
        assert result["update_lost"] == pytest.approx(min(1, lost.item()), abs=1e-3)
        assert result["rounding_noise"] == pytest.approx(noise.item(), abs=1e-2)
        return result, done.stderr

    result, said = fuse()
    assert (result["matrices"], said) == ({"affine4": 11, chosen: 4}, "")
    assert result["update_lost"] < 0.02
    untouched = "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(weights_of(tmp_path / "out")[untouched], weights_of(base)[untouched])
    result, said = fuse(quantize="affine4", force=True)
    assert result["update_lost"] > 0.5
    assert f"lost {result['update_lost']:.0%}" in said


def test_peft_reads_the_adapter_of_pmetal(tiny, tmp_path):
    targets, model = ["q_proj", "o_proj"], tiny("llama")
    original = reference.make_adapter(model, tmp_path / "original", target_modules=targets, use_rslora=True)
    lora, tensors = load_file(original / "adapter_model.safetensors"), {}
    for name, weight in weights_of(model).items():
        if (module := name.removesuffix(".weight")).endswith("proj"):
            for half, placeholder in (("A", torch.zeros(1, weight.shape[1])), ("B", torch.zeros(weight.shape[0], 1))):
                found = lora.get(f"base_model.model.{module}.lora_{half}.weight", placeholder)
                tensors[f"{module.removeprefix('model.')}.lora_{half.lower()}"] = found
    run = tmp_path / "run"
    (run / "checkpoints/best").mkdir(parents=True)
    save_file(tensors, run / "checkpoints/best/lora_weights.safetensors")
    settings = {"r": 8, "alpha": 16.0, "target_modules": targets, "use_rslora": True}
    (run / "adapter_config.json").write_text(json.dumps(settings))
    program.result("convert", lora=run / "checkpoints/best", output=tmp_path / "peft", format="peft")
    ours, theirs = (logits_of(reference.load(model, adapter=adapter)) for adapter in (tmp_path / "peft", original))
    assert torch.equal(ours, theirs)
    error = program.refusal("convert", lora=run / "checkpoints/best", output=run, format="peft", overwrite=True)
    assert "would replace the input" in error["message"]


def test_random_weights_are_those_that_loading_makes(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3", dtype=torch.bfloat16), tmp_path / "source")
    (source / "model.safetensors").unlink()
    made = {"random_weights": True, "seed": 5, "quantize": "affine4"}
    program.result("convert", model=source, output=tmp_path / "out", **made)
    job = {"prompt": "What is 3 plus 4?", "max_tokens": 8, "temperature": 0, "device": "cpu"}
    loaded, converted = (
        program.result("infer", model=source, **job, **made),
        program.result("infer", model=tmp_path / "out", **job),
    )
    assert converted["logprobs"] == loaded["logprobs"]


@pytest.mark.parametrize("quantize", ["affine3", "q4_0"])
def test_threads_do_not_change_the_output(tiny, tmp_path, quantize):
    model = tiny("llama", hidden_size=512, intermediate_size=640, num_hidden_layers=1)
    job = {"model": model, "lora": reference.make_adapter(model, tmp_path / "adapter"), "quantize": quantize}
    results = [program.result("fuse", **job, output=f"{tmp_path}/{n}/", threads=n) for n in (1, 7)]
    assert files_of(tmp_path / "1") == files_of(tmp_path / "7")
    assert results[0]["rounding_noise"] == results[1]["rounding_noise"]


def test_memory_does_not_grow_with_the_model(tiny, tmp_path):
    source = config_only(tiny("qwen3"), tmp_path / "source", vocab_size=65536, hidden_size=1024, dtype="bfloat16")
    for flags in (
        {"model": source, "output": tmp_path / "large", "random_weights": True},
        {"model": tmp_path / "large", "output": tmp_path / "small", "quantize": "affine8"},
    ):
        line = program.command("convert", **flags, threads=4, device="cpu", max_memory="1GiB")
        assert program.peak_seen_from_outside(line, "cpu") < 64 << 20
    assert (tmp_path / "large/model.safetensors").stat().st_size > 128 << 20


def test_overwrite_replaces_the_model_and_spares_other_files(tiny, tmp_path):
    program.result("convert", model=tiny("llama"), output=tmp_path, max_shard_size="50KB")
    for name in ("notes.txt", "pytorch_model.bin", "adapter_model.bin", "special_tokens_map.json", "model.gguf"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "here").symlink_to(tmp_path)
    before = files_of(tmp_path)
    for folder in (tmp_path, tmp_path / "here", tmp_path / "new/..", tmp_path / "new/../here/."):
        for output in (folder, folder / "model.gguf"):
            assert "--overwrite" in program.refusal("convert", model=tiny("qwen3"), output=output)["message"]
    assert files_of(tmp_path) == before
    program.result("convert", model=tiny("qwen3"), output=tmp_path, overwrite=True)
    assert files_of(tmp_path).keys() == {"notes.txt", "model.gguf", *files_of(tiny("qwen3"))}


def test_the_input_is_never_overwritten(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    before = files_of(model)
    (tmp_path / "alias").symlink_to(model)
    (links := tmp_path / "links").mkdir()
    for file in model.iterdir():
        (links / file.name).symlink_to(file)
    for flags in (
        {"model": model, "output": model},
        {"model": model, "output": tmp_path / "alias"},
        {"model": model, "output": tmp_path / "new/../model"},
        {"model": links, "output": model},
        {"model": model, "output": model / "model.safetensors", "format": "gguf"},
    ):
        assert "would replace the input" in program.refusal("convert", **flags, overwrite=True)["message"]
    program.result("convert", model=model, output=model / "beside.gguf")
    assert files_of(model).items() > before.items()


def test_a_model_too_large_for_the_disk_is_refused_with_the_figures(tiny, tmp_path):
    source = config_only(tiny("llama"), tmp_path / "source", vocab_size=1 << 28, hidden_size=1 << 20, head_dim=16)
    error = program.refusal("convert", model=source, output=tmp_path / "a/b", random_weights=True, status=3)
    assert error["needed_bytes"] > 1 << 51 > error["available_bytes"]
    assert not (tmp_path / "a").exists()


def test_a_failed_write_leaves_the_old_model(tiny, tmp_path):
    program.result("convert", model=tiny("llama"), output=tmp_path)
    before = files_of(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    error = program.refusal("convert", model=tiny("qwen3"), output=tmp_path, overwrite=True, preexec_fn=limit, status=1)
    assert "cannot write" in error["message"]
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_conversion_leaves_no_model(tiny, tmp_path, stop):
    source, output = config_only(tiny("llama"), tmp_path / "source", vocab_size=1 << 22), tmp_path / "out"
    line = program.command("convert", model=source, output=output, random_weights=True, quantize="affine2", threads=1)
    with subprocess.Popen(line) as process:
        while not list(output.glob("*/model.safetensors")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        rival = program.run("convert", model=tiny("llama"), output=output)
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
    assert "another process" in rival.stderr
    if stop == signal.SIGINT:
        assert (process.returncode, output.exists()) == (130, False)
    assert not list(output.glob("[!.]*"))
    program.result("convert", model=tiny("llama"), output=output)
    assert files_of(output).keys() == files_of(tiny("llama")).keys()


@pytest.mark.parametrize(
    ("value", "flags", "named"),
    [
        (1e5, {"dtype": "float16"}, "float16"),
        (float("nan"), {"quantize": "mxfp4"}, "NaN"),
        (float("inf"), {"quantize": "q8_0"}, "infinity"),
    ],
)
def test_values_that_the_format_would_spoil_are_refused(tiny, tmp_path, value, flags, named):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    weights, name = weights_of(source), "model.layers.1.mlp.up_proj.weight"
    weights[name][5, 7] = value
    save_file(weights, source / "model.safetensors")
    message = program.refusal("convert", model=source, output=tmp_path / "out", **flags)["message"]
    assert name in message
    assert named in message
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"format": "hf", "quantize": "affine4"}, "--format mlx"),
        ({"format": "mlx", "quantize": "q4_0"}, "--format gguf"),
        ({"format": "gguf", "quantize": "Q4_K_M"}, "llama-quantize"),
        ({"quantize": "nf4"}, "MLX has no nf4"),
        ({"quantize": "affine7"}, "affine7"),
        ({"quantize": "affine4-g128"}, "no matrix"),
        ({"format": "peft"}, "--lora"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny, tmp_path, flags, named):
    assert named in program.refusal("convert", model=tiny("llama"), output=tmp_path / "out", **flags)["message"]


@pytest.mark.parametrize("words", [["fuse"], ["convert", "--format", "mlx-adapter"]])
def test_an_adapter_for_another_model_is_refused(tiny, tmp_path, words):
    adapter = reference.make_adapter(tiny("llama"), tmp_path / "adapter")
    error = program.refusal(*words, model=tiny("qwen3"), lora=adapter, output=tmp_path / "out")
    assert "another model" in error["message"]
