"""Token ids and decoded text against the tokenizers library and transformers."""

import json
import random

import pytest
from text_support import FAMILIES, TEXTS, Probe, byte_level, save, small_model, split
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer


@pytest.fixture
def probe():
    with Probe() as running:
        yield running


def shuffled_texts(count, extra=()):
    """Scraps of the sample texts, which put every kind of character beside every other."""
    draw = random.Random(0)
    scraps = [text[at : at + draw.randint(1, 6)] for text in TEXTS for at in range(len(text))]
    scraps += [" ", "  ", "\n", "<s>", "</think>", *extra] * 20
    return ["".join(draw.choices(scraps, k=draw.randint(1, 12))) for _ in range(count)]


def assert_same_ids(probe, folder, oracle, texts):
    for number, text in enumerate(texts):
        special = number % 2 == 0
        expected = oracle.encode(text, add_special_tokens=special).ids
        assert probe.ask(folder, encode=text, special=special)["ids"] == expected, repr(text)


def assert_same_text(probe, folder, oracle, id_lists):
    for ids in id_lists:
        expected = oracle.decode(ids, skip_special_tokens=False)
        assert probe.ask(folder, decode=ids) == {"text": expected, "streamed": expected}, ids


@pytest.mark.parametrize("family", FAMILIES)
def test_family(probe, tmp_path, family):
    oracle = FAMILIES[family]()
    save(tmp_path, oracle)
    assert probe.ask(tmp_path) == {"size": oracle.get_vocab_size(), "eos_id": oracle.token_to_id("</s>")}
    assert_same_ids(probe, tmp_path, oracle, TEXTS + shuffled_texts(300))

    draw = random.Random(1)
    noise = [draw.choices(range(oracle.get_vocab_size() + 20), k=draw.randint(0, 8)) for _ in range(300)]
    assert_same_text(probe, tmp_path, oracle, [oracle.encode(text).ids for text in TEXTS] + noise)


@pytest.mark.parametrize("family", ["qwen", "minimax", "deepseek", "llama2"])
def test_long_runs(probe, tmp_path, family):
    oracle = FAMILIES[family]()
    runs = [unit * 20_000 + "x" for unit in (" ", "\n ", "a", "A", "7", "=", "漢", "\u0307\u0323")]
    assert_same_ids(probe, save(tmp_path, oracle), oracle, runs)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
def test_split_behavior(probe, tmp_path, behavior, invert):
    oracle = byte_level()
    oracle.pre_tokenizer = byte_level(split(r"[\saeiou]", behavior, invert)).pre_tokenizer
    assert_same_ids(probe, save(tmp_path, oracle), oracle, TEXTS + shuffled_texts(50))


@pytest.mark.parametrize("family", ["qwen", "llama2", "mistral"])
def test_added_token_flags(probe, tmp_path, family):
    oracle = FAMILIES[family]()
    flags = {
        "[L]": {"lstrip": True},
        "[R]": {"rstrip": True},
        "[LR]": {"lstrip": True, "rstrip": True},
        "word": {"single_word": True},
        "[L]ong": {},
    }
    tokens = [AddedToken(content, normalized=False, **options) for content, options in flags.items()]
    tokens += [AddedToken("re\u0301sume\u0301", normalized=True), AddedToken("new york", normalized=True)]
    oracle.add_tokens(tokens)
    spellings = [token.content for token in tokens] + ["résumé", "_"]
    texts = shuffled_texts(600, spellings * 4)
    assert_same_ids(probe, save(tmp_path, oracle), oracle, texts)
    assert_same_text(probe, tmp_path, oracle, [oracle.encode(text).ids for text in texts[:100]])


def test_older_file_layout(probe, tmp_path):
    oracle = FAMILIES["gpt2"]()
    file = json.loads(oracle.to_str())
    del file["model"]["type"]
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(file, sort_keys=True), encoding="utf-8-sig")
    assert_same_ids(probe, tmp_path, oracle, TEXTS)


@pytest.mark.parametrize("source", ["config", "special_tokens_map"])
def test_tokens_from_the_side_files(probe, tmp_path, source):
    tokenizer = FAMILIES["llama3"]()
    if source == "config":
        listed = {tokenizer.get_vocab_size(): {"content": "<extra>", "rstrip": True, "special": True}}
        save(tmp_path, tokenizer, added_tokens_decoder=listed, eos_token="<end>", add_bos_token=False)
    else:
        save(tmp_path, tokenizer)
        named = {"eos_token": {"content": "<end>", "lstrip": True}, "additional_special_tokens": ["<extra>"]}
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(named))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    text = "a <extra>  b  <end> c"
    assert probe.ask(tmp_path) == {"size": len(oracle), "eos_id": oracle.eos_token_id}
    assert probe.ask(tmp_path, encode=text, special=True)["ids"] == oracle.encode(text)


def test_small_model(probe):
    folder = small_model()
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_ids(probe, folder, oracle, TEXTS + shuffled_texts(500))
    assert_same_text(probe, folder, oracle, [oracle.encode(text).ids for text in TEXTS])

    # transformers 5 rebuilds this tokenizer without its Digits step, so it differs where spaces precede a digit.
    auto = AutoTokenizer.from_pretrained(folder)
    assert probe.ask(folder) == {"size": len(auto), "eos_id": auto.eos_token_id}
    for text in TEXTS:
        if "  7" not in text:
            assert probe.ask(folder, encode=text, special=True)["ids"] == auto.encode(text)
