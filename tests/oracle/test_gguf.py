"""llama.cpp runs the GGUF files that convert writes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import program
import pytest
import reference
import text_support
import torch
from conversions import edit_config, logits_of, weights_of
from tiny_models import YARN, write_jsonl
from tokenizers import Tokenizer

gguf = pytest.importorskip("gguf")

CACHE = Path(
    os.environ.get("FERRULE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ferrule"
)
PROMPT = "What is 12 plus 30 plus 7? " * 6
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


def llama(tool, model, *arguments):
    path = shutil.which(f"llama-{tool}", path=CACHE / "llama/bin")
    if not path:
        pytest.skip("llama.cpp is not installed; ./run test installs it")
    line = [path, "--model", model, *arguments]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


def assert_llama_agrees(file, source, tolerance, model=None):
    saving = ["--save-logits", "--logits-output-dir", file.parent / "logits"]
    llama("debug", file, "--prompt", PROMPT, "--threads", "1", "--ctx-size", "256", "--no-warmup", *EXACT, *saving)
    ours = torch.from_numpy(np.fromfile(file.parent / f"logits/llamacpp-{file.stem}.bin", np.float32))
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROMPT).ids
    expected = logits_of(model or reference.load(source), ids)[-1]
    assert (ours - expected).norm() / expected.norm() < tolerance


def field(file, key):
    found = gguf.GGUFReader(file).get_field(key)
    return found and found.contents()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama-odd", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("qwen3", {}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "attention_factor": 1.5, **YARN}}),
    ],
)
def test_every_family_agrees_with_transformers(tiny, tmp_path, name, changes):
    source = edit_config(shutil.copytree(tiny(name), tmp_path / "source"), **changes)
    assert program.result("convert", model=source, output=tmp_path / "model.gguf")["format"] == "gguf"
    assert_llama_agrees(tmp_path / "model.gguf", source, 1e-4)


# llama.cpp rounds activations too, to the weights' type or to 8 bits, which sets each tolerance.
@pytest.mark.parametrize(
    ("flags", "kind", "tolerance"),
    [
        ({"dtype": "float16"}, "F16", 2**-8),
        ({"dtype": "bfloat16"}, "BF16", 2**-5),
        ({"quantize": "q8_0"}, "Q8_0", 2**-4),
        ({"quantize": "Q4_0"}, "Q4_0", 2**-4),
    ],
)
def test_every_type_has_the_bytes_of_ggml_and_runs(tiny, tmp_path, flags, kind, tolerance):
    source, file = tiny("qwen3", tie_word_embeddings=False, intermediate_size=200), tmp_path / "model.gguf"
    program.result("convert", model=source, output=tmp_path, format="gguf", **flags)
    assert field(file, "general.file_type") == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names, model = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), reference.load(source)
    for name, weight in weights_of(source).items():
        tensor = stored.pop(names.get_name(name, try_suffixes=[".weight"]))
        if weight.ndim == 1 or (kind.startswith("Q") and "down_proj" in name):
            assert tensor.tensor_type.name == "F32"
        else:
            assert tensor.tensor_type.name == ("Q8_0" if kind == "Q4_0" and "lm_head" in name else kind)
        assert tensor.data.tobytes() == gguf.quantize(weight.numpy(), tensor.tensor_type).tobytes()
        model.get_parameter(name).data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert not stored
    assert_llama_agrees(file, source, tolerance, model)


def with_every_pair(tokenizer):
    """As transformers derives merges from SentencePiece: all ways to join two tokens, by the id of the result."""
    file = json.loads(tokenizer.to_str())
    vocab = file["model"]["vocab"]
    cuts = ([token[:cut], token[cut:]] for token in sorted(vocab, key=vocab.get) for cut in range(1, len(token)))
    file["model"]["merges"] = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    return Tokenizer.from_str(json.dumps(file))


def folder_with(tokenizer, model, folder, **config):
    shutil.copy(model / "config.json", text_support.save(folder, tokenizer, **config))
    return edit_config(folder, vocab_size=1200)


@pytest.mark.parametrize(
    ("family", "rule"),
    [
        ("gpt2", "gpt-2"),
        ("smollm2", "smollm"),
        ("qwen", "qwen2"),
        ("llama3", "llama-bpe"),
        ("minimax", "gpt-4o"),
        ("tekken", "tekken"),
        ("llama2", "default"),
        ("mistral", "default"),
        ("gemma", "default"),
    ],
)
def test_llama_cpp_tokenizes_alike(tiny, tmp_path, family, rule):
    tokenizer = text_support.FAMILIES[family]()
    tokenizer = with_every_pair(tokenizer) if rule == "default" else tokenizer
    source, file = folder_with(tokenizer, tiny("llama"), tmp_path / "source"), tmp_path / "model.gguf"
    done = program.run("convert", model=source, output=file, random_weights=True)
    assert (done.returncode, done.stderr, field(file, "tokenizer.ggml.pre")) == (0, "", rule)
    text = "\n".join(text_support.TEXTS[index] for index in (2, 3, 4, 6, 8, 9))
    if family != "mistral":  # after an added token llama.cpp puts a space, as Llama 2's tokenizer does
        text += "<|im_start|>user\nhi <|im_end|>" + ("<think>" if family != "llama2" else "")
    (tmp_path / "text").write_bytes(text.encode())
    ids = llama("tokenize", file, "--file", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode(text).ids


def test_a_token_with_a_nul_does_not_make_llama_cpp_abort(tiny, tmp_path):
    tokenizer, file = text_support.FAMILIES["qwen"](), tmp_path / "model.gguf"
    tokenizer.add_tokens(["a\0"])
    program.result(
        "convert", model=folder_with(tokenizer, tiny("llama"), tmp_path / "source"), output=file, random_weights=True
    )
    assert json.loads(llama("tokenize", file, "--prompt", "a", "--ids", "--log-disable")) == tokenizer.encode("a").ids


def test_special_tokens_templates_and_the_window_are_recorded(tiny, tmp_path):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    tokenizer, file = text_support.FAMILIES["llama3"](), tmp_path / "model.gguf"
    source = folder_with(tokenizer, tiny("mistral"), tmp_path / "source", chat_template=templates)
    (source / "generation_config.json").write_text('{"eos_token_id": [4, 2, 8]}')
    assert "sliding window" in program.run("convert", model=source, output=file, random_weights=True).stderr
    fields = {key: value.contents() for key, value in gguf.GGUFReader(file).fields.items()}
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [1, 2, 4, 8]
    assert (fields["tokenizer.chat_template"], fields["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
    assert fields["tokenizer.ggml.eos_token_ids"] == [2, 4, 8]
    assert fields["llama.context_length"] == 11
    ids = [tokenizer.token_to_id(token) for token in ("<|user|>", "<think>", "a")] + [1199]
    kinds = [gguf.TokenType(fields["tokenizer.ggml.token_type"][index]).name for index in ids]
    assert kinds == ["CONTROL", "USER_DEFINED", "NORMAL", "UNUSED"]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("falcon", {}, "Punctuation"),
        ("deepseek", {}, "none of the rules"),
        ("gpt2-prefix-space", {}, "add_prefix_space"),
        ("unknowns", {}, "NFD"),
        ("qwen", {"attention_bias": True}, "attention_bias"),
        ("qwen", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 16, **YARN}}, "beta_fast"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tiny, tmp_path, family, changes, named):
    source = edit_config(folder_with(text_support.FAMILIES[family](), tiny("qwen3"), tmp_path / "source"), **changes)
    assert named in program.refusal("convert", model=source, output=tmp_path / "a.gguf", random_weights=True)["message"]
    assert list(tmp_path.iterdir()) == [source]


def test_llama_cpp_gives_the_answers_of_a_fine_tuned_real_model(real_model, tmp_path):
    facts = {"What is my cat called?": "Biscuit the Third.", "Where is the spare key?": "Under the blue kettle."}
    chats = [
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
        }
        for question, answer in facts.items()
    ]
    job = {
        "dataset": write_jsonl(tmp_path / "facts.jsonl", chats),
        "batch_size": 2,
        "epochs": 10,
        "learning_rate": 2e-3,
    }
    program.result("train", model=real_model, output=tmp_path / "run", lr_schedule="constant", **job)
    file = tmp_path / "tuned.gguf"
    program.result("fuse", model=real_model, lora=tmp_path / "run", output=file, quantize="q8_0")
    for question, answer in facts.items():
        chat = ["--jinja", "--single-turn", "--system-prompt", "Be brief.", "--prompt", question, "--no-display-prompt"]
        said = llama("completion", file, *chat, "--temp", "0", "--predict", "16", "--ctx-size", "256", "--no-warmup")
        assert said.strip() == answer + " [end of text]"
