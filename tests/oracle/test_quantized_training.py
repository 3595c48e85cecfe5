"""QLoRA equals PEFT's LoRA on the same weights, decoded."""

import program
import pytest
import reference
import torch
from tiny_models import records

NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]
FP4 = [sign * size / 6 for sign in (-1, 1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
STEPS = {"batch_size": 4, "learning_rate": 1e-3}


def train(model, dataset, output, device, **flags):
    flags = {"max_steps": 6, "dtype": "float32", "no_shuffle": True, "logging_steps": 1, **STEPS, **flags}
    program.result("train", model=model, dataset=dataset, output=output, device=device, **flags)
    return program.metrics(output)


def peft_losses(model, folder):
    return reference.train(model, reference.examples(folder, records(30)), steps=6, **STEPS)[0]


@pytest.mark.parametrize("quantize", ["affine4", "affine3", "mxfp4", "mxfp8"])
def test_over_a_quantized_checkpoint(tiny, dataset, tmp_path, device, quantize):
    folder, quantized, decoded = tiny("qwen3"), tmp_path / "quantized", tmp_path / "decoded"
    program.result("convert", model=folder, output=quantized, quantize=quantize, format="mlx")
    program.result("convert", model=quantized, output=decoded, format="hf", dtype="float32")
    adapter = reference.make_adapter(folder, tmp_path / "start", use_rslora=True)
    expected = peft_losses(reference.load(decoded, adapter=adapter), folder)
    assert train(quantized, dataset, tmp_path / "stored", device, lora=adapter) == pytest.approx(expected, abs=1e-4)
    on_load = train(folder, dataset, tmp_path / "on-load", device, lora=adapter, quantize=quantize)
    assert on_load == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "levels"), [("nf4", NF4), ("fp4", FP4)])
def test_pmetals_formats_quantize_the_layers_alone(tiny, dataset, tmp_path, device, name, levels):
    folder = tiny("qwen3")
    adapter = reference.make_adapter(folder, tmp_path / "start")
    model = reference.load(folder, adapter=adapter)
    levels = torch.tensor(levels)
    for tensor_name, weight in model.named_parameters():
        if "base_layer" in tensor_name:
            blocks = weight.data.view(-1, 32)
            scales = blocks.abs().amax(1, keepdim=True)
            blocks.copy_(levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales)
    losses = train(folder, dataset, tmp_path / "out", device, lora=adapter, quantization=name, quant_block_size=32)
    assert losses == pytest.approx(peft_losses(model, folder), abs=1e-4)


def test_int8_stays_near_the_unquantized_run(tiny, dataset, tmp_path, device):
    plain, int8 = (
        train(tiny("qwen3"), dataset, tmp_path / kind, device, quantization=kind, dtype="bfloat16")
        for kind in ("none", "int8")
    )
    assert int8 != plain
    assert int8 == pytest.approx(plain, rel=0.01)


def test_quantized_weights_cannot_be_trained_or_changed_on_resume(tiny, dataset, tmp_path):
    job = {"model": tiny("qwen3"), "dataset": dataset, "output": tmp_path, "max_steps": 1, "device": "cpu"}
    assert "--quantize" in program.refusal("train", **job, fine_tune_type="full", quantize="affine4")["message"]
    program.result("train", **job, quantize="affine4")
    assert "--quantize" in program.refusal("train", **job, quantize="affine8", resume=True)["message"]
