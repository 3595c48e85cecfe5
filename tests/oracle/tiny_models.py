"""Tiny random checkpoints of every family, written by transformers, and data for them."""

import copy
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for turn in messages %}<|open|>{{ turn.role }}\n{{ turn.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
BASE = {
    "vocab_size": 419,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.11, "residual_multiplier": 0.6, "logits_scaling": 1.7}
SHAPES = {
    "granite": ("granite", {**GRANITE, "attention_bias": True, "mlp_bias": True}),
    "llama": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "llama-odd": (
        "llama",
        {"hidden_size": 8, "intermediate_size": 13, "num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (
        "mistral",
        {
            "sliding_window": 11,
            "head_dim": 24,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN},
        },
    ),
    "qwen3": ("qwen3", {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-odd": ("qwen3", {"hidden_size": 10, "intermediate_size": 7, "head_dim": 2, "num_hidden_layers": 3}),
}
LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
# With few heads, many keys would score exactly 0, and torch breaks such ties as it likes.
INDEXED = {**LATENT, "index_topk": 10, "index_n_heads": 24, "index_head_dim": 16}
DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7, **YARN}
EXPERT_SHAPES = {
    "granitemoe": (
        "granitemoe",
        {**GRANITE, "num_local_experts": 7, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "head_dim": 32,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_moe-odd": (
        "qwen3_moe",
        {
            "hidden_size": 24,
            "decoder_sparse_step": 2,
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 12,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
    ),
    "minimax_m2": (
        "minimax_m2",
        {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 2, "bos_token_id": 1},
    ),
    "deepseek_v3": ("deepseek_v3", {**LATENT, "n_shared_experts": 2, "rope_parameters": DEEPSEEK_YARN}),
    "deepseek_v3-odd": (
        "deepseek_v3",
        {
            **LATENT,
            "num_hidden_layers": 2,
            "q_lora_rank": None,
            "kv_lora_rank": 11,
            "qk_nope_head_dim": 5,
            "qk_rope_head_dim": 6,
            "v_head_dim": 7,
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
        },
    ),
    "deepseek_v32": ("deepseek_v32", {**INDEXED, "num_hidden_layers": 2, "rope_parameters": DEEPSEEK_YARN}),
    "glm4_moe": (
        "glm4_moe",
        {
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "moe_intermediate_size": 32,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {**LATENT, "num_hidden_layers": 2, "n_group": 1, "topk_group": 1}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {
            **INDEXED,
            "num_hidden_layers": 6,
            "n_group": 1,
            "topk_group": 1,
            "indexer_types": ["full", "shared", "shared", "shared", "full", "shared"],
        },
    ),
}
# Groups of 64 divide all rows, so that these can be quantized.
HYBRID = {
    "num_hidden_layers": 4,
    "intermediate_size": 128,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
# The types without "_text" are multimodal, as the published checkpoints are.
HYBRID_SHAPES = {
    "qwen3_5": ("qwen3_5", {**HYBRID, "tie_word_embeddings": True}),
    "qwen3_5-odd": (
        "qwen3_5_text",
        {
            "hidden_size": 22,
            "intermediate_size": 13,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "head_dim": 12,
            "partial_rotary_factor": 0.5,
            "attention_bias": True,
            "linear_num_key_heads": 3,
            "linear_num_value_heads": 9,
            "linear_key_head_dim": 5,
            "linear_value_head_dim": 7,
            "linear_conv_kernel_dim": 3,
        },
    ),
    # With the published sizes of heads, which the tuned kernels are for.
    "qwen3_5-wide": (
        "qwen3_5_text",
        {**HYBRID, "num_hidden_layers": 2, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {**HYBRID, **SHARED_EXPERT, "num_hidden_layers": 2}),
    "qwen3_next": ("qwen3_next", {**HYBRID, **SHARED_EXPERT, "mlp_only_layers": [1], "norm_topk_prob": False}),
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-3}
# Neither `expand` nor the bounds on the time step may have any effect.
NEMOTRON = {
    "num_hidden_layers": None,
    "head_dim": 32,
    "intermediate_size": 128,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 16,
    "expand": 2,
    "time_step_min": 0.5,
    "time_step_max": 1.0,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
CONVOLUTION_SHAPES = {
    "lfm2": ("lfm2", {**LFM2, "intermediate_size": 160, "block_multiple_of": 64}),
    "lfm2-odd": (
        "lfm2",
        {
            "hidden_size": 24,
            "intermediate_size": 13,
            "block_auto_adjust_ff_dim": False,
            "full_attn_idxs": [1],
            "conv_L_cache": 5,
            "conv_bias": True,
            "tie_word_embeddings": False,
        },
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {
            **LFM2,
            "intermediate_size": 128,
            "num_dense_layers": 1,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "routed_scaling_factor": 1.5,
        },
    ),
    "nemotron_h": ("nemotron_h", {**NEMOTRON, "hybrid_override_pattern": "ME*M-"}),
    "nemotron_h-odd": (
        "nemotron_h",
        {
            **NEMOTRON,
            "hybrid_override_pattern": "M-*EM",
            "hidden_size": 22,
            "head_dim": 6,
            "mamba_num_heads": 9,
            "mamba_head_dim": 7,
            "n_groups": 3,
            "ssm_state_size": 5,
            "conv_kernel": 3,
            "use_conv_bias": False,
            "use_bias": True,
            "mlp_bias": True,
            "moe_latent_size": 12,
            "moe_intermediate_size": 20,
            "n_group": 3,
            "topk_group": 2,
            "norm_topk_prob": False,
        },
    ),
    # With the published sizes of heads and states, which the tuned kernels are for.
    "nemotron_h-wide": (
        "nemotron_h",
        {
            **NEMOTRON,
            "hybrid_override_pattern": "M*-",
            "mamba_num_heads": 4,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
        },
    ),
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"intermediate_size": 128, "head_dim": 32, "sliding_window": 9, "layer_types": [SLIDING, FULL]}
GEMMA3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e3},
    FULL: {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
GEMMA3 = {**GEMMA, "query_pre_attn_scalar": 23, "rope_parameters": GEMMA3_ROPE}
GEMMA4 = {**GEMMA, "global_head_dim": 64, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# As E2B and E4B. One full layer has keys that nobody shares, and two sliding layers share one's.
SHARED_KEYS = {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": BASE["vocab_size"],
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 64}
ODD_GEMMA = {"hidden_size": 20, "intermediate_size": 13, "head_dim": 6, "attention_bias": True}
GEMMA_SHAPES = {
    "gemma3": ("gemma3", GEMMA3),
    "gemma3-odd": ("gemma3_text", {**GEMMA3, **ODD_GEMMA, "final_logit_softcapping": 2.0}),
    "gemma4": ("gemma4", {**GEMMA4, **SHARED_KEYS}),
    "gemma4-odd": (
        "gemma4_text",
        {
            **GEMMA4,
            **SHARED_KEYS,
            **KEYS_AS_VALUES,
            **ODD_GEMMA,
            "global_head_dim": 18,
            "hidden_size_per_layer_input": 5,
        },
    ),
    # With the published sizes of heads, which the tuned kernels are for.
    "gemma4-wide": ("gemma4_text", {**GEMMA4, **KEYS_AS_VALUES, "head_dim": 256, "global_head_dim": 512}),
    "gemma4_moe": ("gemma4_text", {**GEMMA4, **KEYS_AS_VALUES, **GEMMA_EXPERTS}),
    "gemma4_unified": ("gemma4_unified", {**GEMMA4, **KEYS_AS_VALUES}),
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# The smallest image encoder of each multimodal type.
VISION = {
    "qwen3_5": QWEN_VISION | {"out_hidden_size": BASE["hidden_size"]},
    "qwen3_5_moe": QWEN_VISION | {"out_hidden_size": BASE["hidden_size"]},
    "gemma3": TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2},
}


def records(count, seed=0):
    """Sums in words, of uneven lengths."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        numbers = [draw.randint(1, 99) for _ in range(draw.randint(2, 7))]
        steps = [f"Adding {n} gives {sum(numbers[: i + 1])}." for i, n in enumerate(numbers)]
        rows.append({"instruction": f"What is {' plus '.join(map(str, numbers))}?", "output": " ".join(steps)})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|pad|>", "<|open|>", "<|close|>"],
    )
    bpe.train_from_iterator((text for row in records(50) for text in row.values()), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|close|>", chat_template=TEMPLATE)


ALL_SHAPES = SHAPES | EXPERT_SHAPES | HYBRID_SHAPES | GEMMA_SHAPES | CONVOLUTION_SHAPES


def make_model(name, folder, dtype=torch.float32, shard_size="1GB", **changes):
    family, shape = ALL_SHAPES[name]
    torch.manual_seed(0)
    settings = copy.deepcopy({**BASE, "eos_token_id": 2, **shape, **changes})
    if family in VISION:
        tied = settings.get("tie_word_embeddings", family.startswith("gemma"))
        config = AutoConfig.for_model(
            family, text_config=settings, vision_config=dict(VISION[family]), tie_word_embeddings=tied
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():  # ones and zeros would hide a norm or bias that is left out
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1 or key.endswith("bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
        for key, parameter in model.named_parameters():
            if key.endswith("dt_bias"):  # a fast decay would hide a state that is lost
                parameter.sub_(6)
            if family.startswith("gemma4") and key.endswith("q_norm.weight"):  # it stands in for the scores' scale
                parameter.mul_(2 / len(parameter) ** 0.5)
            if key.endswith(("conv1d.weight", "conv.weight")):
                parameter.normal_(std=0.5)
        for key, buffer in model.named_buffers():
            if key.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(std=0.1)
            if key.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder
