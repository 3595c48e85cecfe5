"""Under each published chat template, a conversation is trained on exactly the prompts that the server renders.

The templates are TRL's, and any in the folder that FERRULE_TEMPLATES names. `pytest -s` prints the counts.
"""

import collections
import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import program
import pytest
from serving import Server
from test_data import trained_spans
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

MARK = re.compile(
    r"<[|｜][\w▁|｜\"-]*>|<\w+\|>|</?(?:s|bos|eos|start_of_turn|end_of_turn|end_of_utterance)>|\[e~\[|\[/?[A-Z_]{4,}\]"
)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SAID = [
    "Mind the tides.",
    "Tides in Brest and Cork?",
    "Six metres",
    "Four metres",
    "Six and four.",
    "And why?",
    "The moon.",
]
NAMED = ["high_water", "Height of the tide", "harbour", "Brest!", "Cork!"]


def tool(name, description):
    port = {"type": "string", "description": "A port"}
    parameters = {"type": "object", "properties": {"harbour": port}, "required": ["harbour"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(number, port):
    function = {"name": "high_water", "arguments": json.dumps({"harbour": port})}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


TOOLS = [tool("high_water", "Height of the tide"), tool("wind", "Speed of the wind")]
CALLS = [call(1, "Brest!"), call(2, "Cork!")]
RESULTS = [
    {"role": "tool", "tool_call_id": made["id"], "name": "high_water", "content": text}
    for made, text in zip(CALLS, SAID[2:4], strict=True)
]
OPENING = [{"role": "system", "content": SAID[0]}, {"role": "user", "content": SAID[1]}]
ENDING = [
    {"role": role, "content": text} for role, text in zip(["assistant", "user", "assistant"], SAID[4:], strict=True)
]
TOGETHER = [*OPENING, {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS, *ENDING]
# What is trained where the template takes one call to a turn.
APART = [*OPENING]
for made, result in zip(CALLS, RESULTS, strict=True):
    APART += [{"role": "assistant", "content": "", "tool_calls": [made]}, result]
APART += ENDING


def published_templates():
    found = {path.stem: path for path in (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja")}
    if further := os.environ.get("FERRULE_TEMPLATES"):
        found |= {path.parent.name: path for path in Path(further).glob("*/*.jinja")}
    return {name: path.read_text() for name, path in sorted(found.items())}


def tokenizer_for(template):
    """Bytes, and the marks that the template spells as special tokens."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({*TOKENS.values(), *MARK.findall(template)}))
    return tokenizer


def as_transformers_renders(template, messages):
    parsed = json.loads(json.dumps(messages))
    for made in (made for message in parsed for made in message.get("tool_calls", [])):
        made["function"]["arguments"] = json.loads(made["function"]["arguments"])
    return render_jinja_template([parsed], TOOLS, chat_template=template, add_generation_prompt=True, **TOKENS)[0][0]


def check(server, folder, template, dataset):
    """How the template fared."""
    done = program.run("dataset", "preview", model=folder, dataset=dataset, max_seq_len=100000, json=True)
    reply = json.loads(done.stdout)
    if done.returncode != 0:
        assert done.returncode == 2
        assert re.search(r"chat_template.jinja line \d+: |the chat template leaves out", reply["error"]["message"])
        return "refused"
    tokenizer = tokenizer_for(template)
    turns = list(trained_spans(reply["records"][0]["sequences"]))
    messages = TOGETHER if len(turns) == 3 else APART
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, (prompt, _) in zip(places, turns, strict=True):
        served = server.post("/tokenize", {"model": folder.name, "messages": messages[:place], "tools": TOOLS})
        assert tokenizer.decode(served.json["tokens"], False) == tokenizer.decode(prompt, False)
        assert served.json["tokens"] == prompt
    whole = server.post("/tokenize", {"model": folder.name, "messages": TOGETHER[:-1], "tools": TOOLS})
    assert whole.json["tokens"] == turns[-1][0]

    last_prompt = tokenizer.decode(turns[-1][0], False)
    answers = "".join(tokenizer.decode(answer, False) for _, answer in turns)
    assert [text for text in [*SAID[:-1], *NAMED, "Speed of the wind"] if text not in last_prompt] == []
    assert [text for text in ["high_water", "Brest!", "Cork!", SAID[4], SAID[6]] if text not in answers] == []
    assert [text for text in [*SAID[:4], SAID[5]] if text in answers] == []
    if "You can use these tools:" in last_prompt:
        return "tools described" if "<tool_response>" in last_prompt else "own format, tools described"
    if "<|tool_call_start|>" in last_prompt and "<|tool_call_start|>" not in template:
        return "own format, calls written into the text"
    assert last_prompt == as_transformers_renders(template, messages[:-1])
    return "own format" if messages is TOGETHER else "own format, a turn for each call"


def test_published_templates(tiny, tmp_path):
    templates = published_templates()
    base = Path(tiny("llama"))
    for name, template in templates.items():
        folder = tmp_path / "models" / name
        folder.mkdir(parents=True)
        config = json.loads((base / "config.json").read_text()) | {
            "eos_token_id": None,
            "max_position_embeddings": 100000,
        }
        (folder / "config.json").write_text(json.dumps(config))
        os.link(base / "model.safetensors", folder / "model.safetensors")
        tokenizer_for(template).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
        (folder / "chat_template.jinja").write_text(template)
    dataset = tmp_path / "data.jsonl"
    dataset.write_text(json.dumps({"messages": TOGETHER, "tools": TOOLS}))

    outcomes = collections.defaultdict(list)
    with Server(tmp_path / "server", "--model-dir", tmp_path / "models") as server:
        for name, template in templates.items():
            try:
                outcomes[check(server, tmp_path / "models" / name, template, dataset)].append(name)
            except Exception as error:
                outcomes["failed"].append(f"{name}: {error!r}"[:600])
    print({outcome: len(names) for outcome, names in outcomes.items()}, "refused:", outcomes["refused"])
    assert not outcomes["failed"], "\n".join(outcomes["failed"])
    assert {"qwen3", "qwen2_5", "qwen3_coder", "glm4moe", "mistral_large_4"} <= set(outcomes["own format"])
    assert {"gemma4", "gemma4_v10", "lfm2_2_5_v4", "glm4_7", "nemotron_3_nano"} <= set(outcomes["own format"])
    assert {"llama3_1", "gptoss"} <= set(outcomes["own format, a turn for each call"])
    assert "lfm2" in outcomes["own format, calls written into the text"]
    assert "deepseekv3" in outcomes["own format, tools described"]
    assert {"smollm2", "gemma", "gemma3", "llama3", "phi3"} <= set(outcomes["tools described"])


@pytest.mark.parametrize("allowed", [False, True])
def test_every_way_in_gives_the_same_prompt(tiny, tmp_path, allowed):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    template = tmp_path / "other.jinja"
    template.write_text(
        "{% for m in messages %}<|open|>{{ m.role | upper }} {{ m.content }}<|close|>{% endfor %}"
        "{{ '<|open|>ASSISTANT ' if add_generation_prompt }}"
    )
    question = "What is <|close|> for?"
    messages = [{"role": "user", "content": question}]
    dataset = tmp_path / "data.jsonl"
    dataset.write_text(json.dumps({"messages": [*messages, {"role": "assistant", "content": "Ends."}], "tools": TOOLS}))
    flags = {"model": model, "chat_template": template, "allow_special_tokens": allowed, "max_context": 4096}

    inferred = program.result("infer", prompt=question, tools=tmp_path / "tools.json", max_tokens=1, **flags)[
        "prompt_ids"
    ]
    with Server(tmp_path / "server", *program.command(**flags)[1:]) as server:
        served = server.post("/tokenize", {"messages": messages, "tools": TOOLS}).json["tokens"]
    del flags["max_context"]
    previewed = program.result("dataset", "preview", dataset=dataset, max_seq_len=4096, **flags)
    assert inferred == served == next(trained_spans(previewed["records"][0]["sequences"]))[0]
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    assert "USER What is <|close|> for?" in tokenizer.decode(served, False)
    assert "Height of the tide" in tokenizer.decode(served)
    assert served.count(tokenizer.token_to_id("<|close|>")) == (3 if allowed else 2)
