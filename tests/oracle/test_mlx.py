"""Models and adapters go to mlx-lm and come from it."""

import json
import shutil

import program
import pytest
import reference
import torch
from conversions import IDS, edit_config, logits_of, weights_of

mx = pytest.importorskip("mlx.core")
mlx_utils = pytest.importorskip("mlx.utils")
mlx_lm = pytest.importorskip("mlx_lm.utils")
tuner = pytest.importorskip("mlx_lm.tuner.utils")

FORMATS = {f"affine{bits}": {"mode": "affine", "bits": bits, "group_size": 64} for bits in (2, 3, 4, 5, 6, 8)} | {
    "affine3-g32": {"mode": "affine", "bits": 3, "group_size": 32},
    "affine6-g128": {"mode": "affine", "bits": 6, "group_size": 128},
    "mxfp4": {"mode": "mxfp4", "bits": 4, "group_size": 32},
    "mxfp8": {"mode": "mxfp8", "bits": 8, "group_size": 32},
    "nvfp4": {"mode": "nvfp4", "bits": 4, "group_size": 16},
}
OVERRIDES = {
    "model.embed_tokens": FORMATS["affine8"],
    "model.layers.0.self_attn.k_proj": FORMATS["affine3-g32"],
    "model.layers.0.mlp.up_proj": False,
    "model.layers.1.self_attn.v_proj": {"bits": 6, "group_size": 64},  # affine, though the rest is not
    "model.layers.1.mlp.down_proj": FORMATS["nvfp4"],
}
NO_WINDOW = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}


def to_torch(array):
    return torch.tensor(array.astype(mx.float32).tolist())


def mlx_logits(folder, adapter=None, ids=IDS):
    model, _ = mlx_lm.load_model(folder)
    if adapter:
        tuner.load_adapters(model, adapter).eval()
    return to_torch(model(mx.array([ids]))[0])


def quantized_by_mlx(source, folder, name, overrides=None):
    model, config = mlx_lm.load_model(source)
    choose = overrides and (lambda path, _: overrides.get(path, True))
    model, config = mlx_lm.quantize_model(model, config, **FORMATS[name], quant_predicate=choose)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    mlx_lm.save_model(folder, model)
    mlx_lm.save_config(config, folder / "config.json")
    return folder


def decoded_by_mlx(folder, name):
    """In float32, so that MLX does not round its products to the type of the scales."""
    stored = mx.load(str(folder / "model.safetensors"))
    matrices = {}
    for module in (key.removesuffix(".scales") for key in stored if key.endswith(".scales")):
        planes = [stored[key] for key in (module + ".scales", module + ".biases") if key in stored]
        planes = [plane if plane.dtype == mx.uint8 else plane.astype(mx.float32) for plane in planes]
        values = mx.dequantize(stored[module + ".weight"], *planes, **FORMATS[name], dtype=mx.float32)
        matrices[module + ".weight"] = torch.from_dlpack(values).clone()
    return matrices


def assert_mlx_agrees(answer, folder, adapter=None):
    ids = answer["prompt_ids"] + answer["token_ids"]
    expected = mlx_logits(folder, adapter, ids)[len(answer["prompt_ids"]) - 1 : -1].log_softmax(-1)
    assert answer["logprobs"] == pytest.approx(reference.picked(expected, answer["token_ids"]).tolist(), abs=1e-4)


def assert_infer_agrees(folder, adapter=None):
    job = {"prompt": "What is 12 plus 30 plus 7? " * 3, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    answer = program.result("infer", model=folder, lora=adapter, dtype="float32", device="cpu", **job)
    assert_mlx_agrees(answer, folder, adapter)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_we_decode_as_mlx_does_and_quantize_as_well(tiny, tmp_path, name, dtype):
    source = tiny("qwen3", dtype=dtype, num_hidden_layers=1)
    theirs = decoded_by_mlx(quantized_by_mlx(source, tmp_path / "theirs", name), name)
    assert len(theirs) == 8
    program.result("convert", model=tmp_path / "theirs", output=tmp_path / "decoded", format="hf", dtype="float32")
    decoded = weights_of(tmp_path / "decoded")
    for key, expected in theirs.items():
        ulp = torch.nextafter(expected.abs(), torch.tensor(torch.inf)) - expected.abs()
        assert ((decoded[key] - expected).abs() <= ulp).all(), key

    program.result("convert", model=source, output=tmp_path / "ours", quantize=name)
    original = weights_of(source)
    ours_error, their_error = (
        reference.relative_error(matrices, {key: original[key] for key in theirs})
        for matrices in (decoded_by_mlx(tmp_path / "ours", name), theirs)
    )
    assert ours_error <= their_error * (1 + 1e-6)


@pytest.mark.parametrize("name", ["granite", "llama", "llama-odd", "mistral", "qwen2", "qwen3"])
def test_mlx_lm_computes_what_transformers_does(tiny, tmp_path, name):
    source = tiny(name, **NO_WINDOW.get(name, {}))
    program.result("convert", model=source, output=tmp_path, format="mlx")
    expected = logits_of(reference.load(source))
    torch.testing.assert_close(mlx_logits(tmp_path), expected, rtol=0, atol=1e-4)
    assert torch.equal(logits_of(reference.load(tmp_path)), expected)


@pytest.mark.parametrize(("name", "quantize"), [("llama", "affine4"), ("qwen2", "nvfp4"), ("qwen3", "mxfp8")])
def test_mlx_lm_runs_our_quantized_shards(tiny, tmp_path, name, quantize):
    source = tiny(name, **NO_WINDOW.get(name, {}))
    result = program.result("convert", model=source, output=tmp_path, quantize=quantize, max_shard_size="20KB")
    assert result["matrices"].get("float32") == (2 if name == "llama" else None)  # rows of 96
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_infer_agrees(tmp_path)


def test_overrides_load_and_survive_a_conversion(tiny, tmp_path):
    theirs = quantized_by_mlx(tiny("qwen3"), tmp_path / "theirs", "mxfp4", OVERRIDES)
    assert_infer_agrees(theirs)
    result = program.result("convert", model=theirs, output=tmp_path / "ours")
    assert result["matrices"] == {"mxfp4": 10, "affine8": 1, "affine3-g32": 1, "affine6": 1, "nvfp4": 1, "float32": 1}
    assert torch.equal(mlx_logits(tmp_path / "ours"), mlx_logits(theirs))
    assert_infer_agrees(tmp_path / "ours")

    program.result("convert", model=theirs, output=tmp_path / "half", dtype="float16")
    halved = {key: value.half() if value.is_floating_point() else value for key, value in weights_of(theirs).items()}
    torch.testing.assert_close(weights_of(tmp_path / "half"), halved, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "layers_to_transform": [0],
            "rank_pattern": {"v_proj": 3, "up_proj": 12},
            "alpha_pattern": {"k_proj": 5},
            "use_rslora": True,
        },
    ],
    ids=["plain", "mixed"],
)
def test_mlx_lm_runs_our_adapter_and_it_comes_back(tiny, tmp_path, settings):
    model = tiny("qwen3")
    original = reference.make_adapter(model, tmp_path / "original", **settings)
    expected = logits_of(reference.load(model, adapter=original))
    program.result("convert", model=model, lora=original, output=tmp_path / "mlx", format="mlx-adapter")
    torch.testing.assert_close(mlx_logits(model, tmp_path / "mlx"), expected, rtol=0, atol=1e-4)
    program.result("convert", lora=tmp_path / "mlx", output=tmp_path / "peft", format="peft")
    torch.testing.assert_close(logits_of(reference.load(model, adapter=tmp_path / "peft")), expected, rtol=0, atol=1e-4)


def adapter_by_mlx(base, folder, fine_tune_type="lora", **lora):
    """Of the last layer, saved as mlx_lm.lora saves it."""
    mx.random.seed(0)
    model, _ = mlx_lm.load_model(base)
    lora = {"rank": 4, "scale": 20.0, "dropout": 0.05, **lora}
    if fine_tune_type != "full":
        model.freeze()
        tuner.linear_to_lora_layers(model, 1, lora, use_dora=fine_tune_type == "dora")
    trained = mlx_utils.tree_flatten(model.trainable_parameters())
    folder.mkdir()
    mx.save_safetensors(
        str(folder / "adapters.safetensors"),
        {name: value + 0.004 * mx.random.normal(value.shape) for name, value in trained},
    )
    settings = {"model": str(base), "fine_tune_type": fine_tune_type, "num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "keys",
    [None, ["self_attn.v_proj", "model.layers.0.mlp.up_proj"], ["model.embed_tokens"]],
    ids=["all", "some", "embedding"],
)
def test_the_adapter_of_mlx_lm_runs_here_and_in_peft(tiny, tmp_path, keys):
    model = tiny("qwen3")
    adapter = adapter_by_mlx(model, tmp_path / "adapter", keys=keys)
    assert_infer_agrees(model, adapter)
    program.result("convert", lora=adapter / "adapters.safetensors", output=tmp_path / "peft", format="peft")
    ours = logits_of(reference.load(model, adapter=tmp_path / "peft"))
    torch.testing.assert_close(ours, mlx_logits(model, adapter), rtol=0, atol=1e-4)


def test_mlx_lm_sees_the_fine_tune_in_a_fused_quantized_model(tiny, tmp_path):
    base = quantized_by_mlx(tiny("qwen3"), tmp_path / "base", "affine4")
    adapter = adapter_by_mlx(base, tmp_path / "adapter")
    assert_infer_agrees(base, adapter)
    expected = mlx_logits(base, adapter)

    def missed(**flags):
        program.result("fuse", model=base, lora=adapter, output=tmp_path / "fused", overwrite=True, **flags)
        return (mlx_logits(tmp_path / "fused") - expected).norm() / (mlx_logits(base) - expected).norm()

    assert missed(quantize="none") < 1e-3
    assert missed() < 0.1
    assert missed(quantize="affine4", force=True) > 0.5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"fine_tune_type": "dora"}, "dora"),
        ({"fine_tune_type": "full"}, "full"),
    ],
)
def test_other_kinds_of_fine_tune_are_refused(tiny, tmp_path, settings, named):
    adapter = adapter_by_mlx(tiny("qwen3"), tmp_path / "adapter", **settings)
    message = program.refusal("fuse", model=tiny("qwen3"), lora=adapter, output=tmp_path / "out")["message"]
    assert named in message.replace(str(tmp_path), "")
    assert "--model" in message


def test_settings_that_mlx_lm_would_ignore_are_named(tiny, tmp_path):
    done = program.run("convert", model=tiny("mistral"), output=tmp_path / "window", format="mlx")
    assert (done.returncode, "after 11 tokens" in done.stderr) == (0, True)
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 2.0, "attention_factor": 1.5}
    source = edit_config(shutil.copytree(tiny("qwen3"), tmp_path / "yarn"), rope_parameters=yarn)
    assert (
        "attention_factor" in program.refusal("convert", model=source, output=tmp_path / "out", format="mlx")["message"]
    )
