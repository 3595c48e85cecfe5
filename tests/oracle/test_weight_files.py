"""Safetensors files and adapter configs, exchanged with the libraries that define them."""

import subprocess

import peft
import program
import pytest
import safetensors
import safetensors.torch
import torch
import transformers

PROBE = program.BUILD / "bin/weights_probe"
FLOATS = ["float32", "bfloat16", "float16"]


def probe(*arguments):
    return subprocess.run([PROBE, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def tiny_model():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 12}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


@pytest.mark.parametrize("dtype", FLOATS)
def test_conversion_equals_torch(tmp_path, dtype):
    generator = torch.Generator().manual_seed(0)
    wide = torch.randn(301, 333, generator=generator) * torch.logspace(-10, 6, 333)  # past both ends of float16
    tensors = {name: wide.to(getattr(torch, name)) for name in FLOATS}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'naïve "name"': torch.ones(3).half()}
    safetensors.torch.save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    probe("convert", tmp_path / "theirs", tmp_path / "ours", dtype)
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), expected, rtol=0, atol=0)
    assert safetensors.safe_open(tmp_path / "ours", "pt").metadata() == {"format": "pt"}


def test_lists_tensors_of_other_types(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float64 complex64 float8_e4m3fn float8_e5m2"
    tensors = {name: torch.zeros(2, 3, dtype=getattr(torch, name)) for name in names.split()}
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    theirs = safetensors.safe_open(tmp_path / "theirs", "pt")
    expected = [f"{name} {theirs.get_slice(name).get_dtype()} [2, 3]" for name in sorted(tensors)]
    assert probe("list", tmp_path / "theirs") == expected


def test_reads_the_shards_of_transformers(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    probe("convert", tmp_path, tmp_path / "joined", "float32")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "joined"), model.state_dict(), rtol=0, atol=0)


def ranks_and_scales(config):
    modules = peft.get_peft_model(tiny_model(), config).base_model.model.named_modules()
    return {name: (m.r["default"], m.scaling["default"]) for name, m in modules if hasattr(m, "lora_A")}


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "r": 3, "lora_alpha": 0.5, "exclude_modules": ["v_proj"]},
        {"target_modules": r".*\.1\d?\.mlp\..*_proj", "init_lora_weights": "gaussian", "lora_dropout": 0.1},
        {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
        {
            "target_modules": ["q_proj", "up_proj"],
            "rank_pattern": {"1.mlp.up_proj": 2, "^model.layers.0.self_attn.q_proj": 3, "up_proj": 4},
            "alpha_pattern": {r"layers\.[2-4]\..*": 5, "proj": 7},
        },
    ],
)
@pytest.mark.filterwarnings("ignore:The following alpha_pattern")  # "proj" is there to match nothing
def test_adapter_configs_mean_the_same_to_peft(tmp_path, settings):
    peft.LoraConfig(task_type="CAUSAL_LM", **settings).save_pretrained(tmp_path / "theirs")
    expected = ranks_and_scales(peft.LoraConfig.from_pretrained(tmp_path / "theirs"))
    lines = probe("adapter", tmp_path / "theirs/adapter_config.json", tmp_path / "adapter_config.json", *expected)
    assert [tuple(map(float, line.split())) for line in lines] == list(expected.values())
    assert ranks_and_scales(peft.LoraConfig.from_pretrained(tmp_path)) == expected
