"""What the tokenizer, template and data tests share: the probe program, and small tokenizers of each family."""

import json
import subprocess
from pathlib import Path

import program
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEMPLATES = Path(__file__).parent / "templates"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEXTS = [
    "",
    " ",
    "Hello, world! It's what they'RE saying: we'll see, I'd guess. DON'T McDonald's XMLHttpRequest",
    "  two leading,  inner   and trailing spaces  \n\n\tthen a tab\r\nand CRLF \r \n",
    "In 2024, 1234567 people paid $3.14 or 12,50 €  7 times; ½ ² Ⅷ ٣٤٥ ४२",
    "Größe, façade, naïve, İstanbul, ǅ, ſ; cafe\u0301 a\u0323\u0307 a\u0307\u0323 \u212b ﬁ",
    "Съешь ещё этих мягких булок. Γειά σου κόσμε. שלום עולם. مرحبا بالعالم",
    "今天天气很好，我们去公园。カタカナとひらがな、漢字。안녕하세요 \u1112\u1161\u11ab สวัสดีครับ नमस्ते दुनिया",
    "😀 👩‍👩‍👧‍👦 🇩🇪 👍🏽❤️‍🔥 \U0001d538\U00020000",
    'def f(x):\n    if x >= 10:  # why\n        return {"a": [1, 2]}\n\n\n\t\tpath/to//file\n/* c */ a&&b||c\n',
    "no\u00a0break\u2003em\u3000wide\u180e\u180emongolian \u180e\u200bzero\u2028a\x85b\x1cc\x0b\x0c\x00\x04\ufeff",
    "<s>start</s> mid <s> spaced </s>x<|im_start|>user\nhi<|im_end|>\n<|im_<think></think>▁mark ▁▁",
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
QWEN = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
DEEPSEEK_WORDS = r"[!-/:-@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
SPECIAL_TOKENS = "<unk> <s> </s> <|im_start|> <|im_end|> <|system|> <|user|> <|assistant|> <|observation|>".split()


class Refused(Exception):
    """The probe answered with an InputError."""


class Probe:
    def __init__(self, name="text_probe"):
        self.program = program.BUILD / "bin" / name

    def __enter__(self):
        self.process = subprocess.Popen([self.program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, model, **request):
        print(json.dumps({"model": str(model), **request}), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise Refused(reply["error"])
        return reply


def small_model():
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(SMALL_MODEL, name) for name in ("tokenizer.json", "tokenizer_config.json", "config.json")]
    return Path(files[0]).parent


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def trained(tokenizer, alphabet=(), **options):
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL_TOKENS, initial_alphabet=list(alphabet), show_progress=False, **options
    )
    tokenizer.train_from_iterator([*TEXTS[:-1], "\n\n", "\n\n\n", "the answer is there " * 3], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def with_bos(tokenizer):
    bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    return tokenizer


def byte_level(*splits, normalizer=None, use_regex=False, add_prefix_space=False, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    spell = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    tokenizer.decoder = decoders.ByteLevel()
    return trained(tokenizer, pre_tokenizers.ByteLevel.alphabet())


def byte_fallback(normalizer=None, pre_tokenizer=None, strip=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    file = json.loads(trained(tokenizer, limit_alphabet=90, max_token_length=8).to_str())
    vocab = file["model"]["vocab"]
    for token in ["<think>", "</think>", *(f"<0x{byte:02X}>" for byte in range(256))]:
        vocab[token] = len(vocab)
    return with_bos(Tokenizer.from_str(json.dumps(file)))


def with_unknowns(fuse_unk):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=fuse_unk))
    tokenizer.normalizer = normalizers.NFKC() if fuse_unk else normalizers.NFD()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return trained(tokenizer, limit_alphabet=120)


MARK_SPACES = normalizers.Replace(" ", "▁")
FAMILIES = {
    "gpt2": lambda: byte_level(use_regex=True),
    "gpt2-prefix-space": lambda: byte_level(use_regex=True, add_prefix_space=True),
    "smollm2": lambda: byte_level(pre_tokenizers.Digits(True), use_regex=True),
    "falcon": lambda: byte_level(pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.Digits(), use_regex=True),
    "qwen": lambda: byte_level(split(QWEN), normalizer=normalizers.NFC()),
    "llama3": lambda: with_bos(byte_level(split(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), ignore_merges=True)),
    "minimax": lambda: byte_level(split(O200K, "removed", invert=True), normalizer=normalizers.NFC()),
    "o200k": lambda: byte_level(split(O200K), ignore_merges=True),
    "lfm2": lambda: with_bos(byte_level(split(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")))),
    "nemotron": lambda: byte_level(
        split(O200K.replace(CONTRACTIONS + "?", "").replace("{1,3}", "")), ignore_merges=True
    ),
    "tekken": lambda: with_bos(byte_level(split(O200K.replace(CONTRACTIONS + "?", "").replace("{1,3}", "")))),
    "deepseek": lambda: byte_level(split(r"\p{N}{1,3}"), split("[一-龥ぁ-ゟ゠-ヿ]+"), split(DEEPSEEK_WORDS)),
    "llama2": lambda: byte_fallback(normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])),
    "mistral": lambda: byte_fallback(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: byte_fallback(MARK_SPACES, pre_tokenizers.Split(" ", "merged_with_previous"), strip=False),
    "unknowns": lambda: with_unknowns(fuse_unk=False),
    "fused-unknowns": lambda: with_unknowns(fuse_unk=True),
}


def save(folder, tokenizer, template=None, **config):
    """Writes a model folder without weights."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_bytes((TEMPLATES / f"{template}.jinja").read_bytes())
    return folder
