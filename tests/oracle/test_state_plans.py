"""Plans count what windows and recurrent states really take."""

import large_models
import program
import pytest
from tiny_models import make_tokenizer

MIB = 1 << 20
CONTEXT = 131072
ROW_BYTES = 2 * 8 * 128 * 2  # of one token in one layer
FULL = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": CONTEXT,
}
WINDOWS = FULL | {
    "use_sliding_window": True,
    "sliding_window": 1024,
    "layer_types": 2 * (5 * ["sliding_attention"] + ["full_attention"]),
}
# The states of Qwen3.5-27B, with small matrices.
RECURRENT = FULL | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
}
SLOT_BYTES = 48 * 4 * (48 * 128 * 128 + 3 * (2 * 16 + 48) * 128)
# The states of Gemma-4-31B, with small matrices. Its window layers' rows are twice as wide as its full layers'.
GEMMA = {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 60,
    "layer_types": 10 * (5 * ["sliding_attention"] + ["full_attention"]),
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "max_position_embeddings": 262144,
}


def plan(folder, config, *command, **flags):
    folder = large_models.write_config(folder, config)
    make_tokenizer().save_pretrained(folder)
    return program.result("plan", *command, model=folder, random_weights=True, offload="off", **flags)


def cache_bytes(planned):
    return sum(parts.get("KV cache", 0) for parts in planned["parts"].values())


def test_window_layers_cost_what_their_windows_imply(tmp_path, device):
    implied = (2 * CONTEXT + 10 * 1024) * ROW_BYTES
    flags = {"device": device, "max_context": CONTEXT}
    assert implied <= cache_bytes(plan(tmp_path, WINDOWS, "infer", **flags)) <= 1.1 * implied
    flags |= {"max_concurrent_requests": 1, "base_path": tmp_path / "base"}
    assert implied <= cache_bytes(plan(tmp_path, WINDOWS, "serve", **flags)) <= 1.1 * implied


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_gemmas_wide_window_layers_cost_what_their_windows_imply(tmp_path, device, kv_bits):
    def row_bytes(heads, size):
        return 2 * heads * (2 * size if kv_bits == 16 else size + 4)

    implied = 10 * CONTEXT * row_bytes(4, 512) + 50 * 1024 * row_bytes(16, 256)
    flags = {"device": device, "max_context": CONTEXT, "max_memory": "16GiB", "kv_bits": kv_bits}
    assert implied <= cache_bytes(plan(tmp_path, GEMMA, "infer", **flags)) <= 1.1 * implied
    flags |= {"max_concurrent_requests": 1, "base_path": tmp_path / "base"}
    assert implied <= cache_bytes(plan(tmp_path, GEMMA, "serve", **flags)) <= 1.1 * implied


def test_windows_lengthen_the_context_that_fits(tmp_path):
    flags = {"device": "cpu", "max_memory": 800 * MIB}
    full, windows = (plan(tmp_path, config, "infer", **flags)["max_context"] for config in (FULL, WINDOWS))
    assert 4.5 * full < windows < CONTEXT
    assert plan(tmp_path, WINDOWS, "infer", **flags, max_context=windows)["fits"]


def test_running_places_give_way_to_a_useful_context(tmp_path):
    flags = {"device": "cpu", "max_concurrent_requests": 64, "base_path": tmp_path / "base"}
    planned = plan(tmp_path, RECURRENT, "serve", **flags, max_memory="5GiB")
    assert planned["fits"]
    assert planned["max_context"] >= 16384
    assert "of 64 concurrent requests" in planned["choices"]

    one = plan(tmp_path, RECURRENT, "infer", device="cpu", prompt="Hello", max_tokens=8)
    assert cache_bytes(one) == pytest.approx(SLOT_BYTES + 16 * 64 * ROW_BYTES, rel=0.001)
