"""Trained spans. Each prompt must be the ids that transformers would generate from; the answers are spelt out."""

import itertools
import json

import pytest
from text_support import FAMILIES, TEXTS, Probe, save, small_model
from transformers import AutoTokenizer

TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
CALL = {"function": {"name": "f", "arguments": {"a": 1}}}
TWO_TURNS = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Eins."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Zwei.", "reasoning_content": "Count."},
]
TOOL_USE = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "reasoning_content": "Call.", "tool_calls": [CALL]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "content": "Seven."},
]


@pytest.fixture
def load(tmp_path):
    with Probe() as probe:

        def load_record(folder, record, **options):
            path = tmp_path / "data.jsonl"
            path.write_text(json.dumps(record))
            return probe.ask(folder, dataset=str(path), **options)["records"][0]

        yield load_record


def trained_spans(sequences):
    """Each run of trained ids, after all the ids before it."""
    for sequence in sequences:
        ids, at = sequence["ids"], 0
        for trained, run in itertools.groupby(sequence["trained"]):
            length = len(list(run))
            if trained:
                yield ids[:at], ids[at : at + length]
            at += length


def assert_turns(oracle, sequences, messages, answers, **options):
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (prompt, answer), expected in zip(turns, trained_spans(sequences), answers, strict=True):
        text = oracle.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True, **options)
        assert prompt == oracle.encode(text, add_special_tokens=False)
        assert oracle.decode(prompt + answer) == oracle.decode(prompt) + expected


@pytest.mark.parametrize(
    ("template", "messages", "sequence_count", "answers"),
    [
        (
            "rewriting",
            TWO_TURNS,
            2,
            ["<think>\n\n</think>\n\nEins.<|im_end|>", "<think>\nCount.\n</think>\n\nZwei.<|im_end|>"],
        ),
        (
            "rewriting",
            TOOL_USE,
            1,
            [
                '<think>\nCall.\n</think>\n\n\n<call>f {"a": 1}</call><|im_end|>',
                "<think>\n\n</think>\n\nSeven.<|im_end|>",
            ],
        ),
        ("open_think", TWO_TURNS, 2, ["</think>\n\nEins.<|im_end|>", "Count.\n</think>\n\nZwei.<|im_end|>"]),
        ("no_end_mark", TWO_TURNS, 2, ["</think>Eins.<|user|>", "Count.</think>Zwei.<|user|>"]),
        ("no_end_mark", TOOL_USE, 2, ["Call.</think><call>f\na=1\n</call><|observation|>", "</think>Seven.<|user|>"]),
        ("moving_system", TWO_TURNS, 2, [" Eins.</s>", " Zwei.</s>"]),
        ("moving_system", TWO_TURNS[1:], 1, [" Eins.</s>", " Zwei.</s>"]),
    ],
)
@pytest.mark.parametrize("family", ["qwen", "llama3", "mistral"])
def test_every_turn_follows_its_prompt(load, tmp_path, family, template, messages, sequence_count, answers):
    folder = save(tmp_path / "model", FAMILIES[family](), template)
    oracle = AutoTokenizer.from_pretrained(folder)
    stop_ids = oracle.convert_tokens_to_ids(["<|im_end|>", "<|user|>", "<|observation|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    # These templates' own markup for calls is none that a reply can be parsed in, unless they name one that is.
    tools = [TOOL] if messages is TOOL_USE else None
    if tools:
        with (folder / "chat_template.jinja").open("a") as file:
            file.write("{#- <tool_call> #}")
    sequences = load(folder, {"messages": messages, "tools": tools})
    assert_turns(oracle, sequences, messages, answers, tools=tools)
    assert len(sequences) == sequence_count


def test_template_options_of_a_record(load, tmp_path):
    folder = save(tmp_path / "model", FAMILIES["qwen"](), "rewriting", eos_token="<|im_end|>")
    sequences = load(folder, {"messages": TWO_TURNS[:3], "chat_template_kwargs": {"enable_thinking": False}})
    oracle = AutoTokenizer.from_pretrained(folder)
    assert_turns(oracle, sequences, TWO_TURNS[:3], ["Eins.<|im_end|>"], enable_thinking=False)


def test_small_model(load):
    folder = small_model()
    oracle = AutoTokenizer.from_pretrained(folder)

    sequences = load(folder, {"messages": TWO_TURNS})
    assert_turns(oracle, sequences, TWO_TURNS, ["Eins.<|im_end|>", "Zwei.<|im_end|>"])
    whole = oracle.apply_chat_template(TWO_TURNS)["input_ids"]
    assert [sequence["ids"] for sequence in sequences] == [whole[:-1]]

    # In the whole text, the second answer's line break would merge with the prompt's.
    for answer in (TEXTS[7], "\n\nAfter a blank line", TEXTS[9]):
        messages = [{"role": "user", "content": "Say\n\nit"}, {"role": "assistant", "content": answer}]
        sequences = load(folder, {"instruction": "Say", "input": "it", "output": answer})
        assert_turns(oracle, sequences, messages, [answer + "<|im_end|>"])
        assert next(trained_spans(sequences))[1] == oracle.encode(answer + "<|im_end|>")


@pytest.mark.parametrize("family", ["qwen", "llama3", "llama2", "mistral"])
def test_without_a_template(load, tmp_path, family):
    folder = save(tmp_path / "model", FAMILIES[family]())
    oracle = AutoTokenizer.from_pretrained(folder)

    (sequence,) = load(folder, {"text": TEXTS[2]})
    assert sequence["ids"] == [*oracle.encode(TEXTS[2]), oracle.eos_token_id]
    assert sequence["trained"] == [0] + [1] * (len(sequence["ids"]) - 1)

    for record, prompt, answer in [
        ({"instruction": "Add", "output": "two"}, "### Instruction:\nAdd\n\n### Response:\n", "two"),
        ({"prompt": "the ans", "completion": "wer is"}, "the ans", "wer is"),
    ]:
        ((prompt_ids, answer_ids),) = trained_spans(load(folder, record))
        assert prompt_ids == oracle.encode(prompt)
        assert oracle.decode(prompt_ids + answer_ids) == oracle.decode(prompt_ids) + answer + "</s>"
