"""The newer families' formats under their published templates: an agent's loop in each API, training, and `infer`.

The templates are TRL's copies, or the models' own in the folder that FERRULE_TEMPLATES names. `pytest -s` prints how
many tokens of each turn were computed again.
"""

import ast
import itertools
import json
import random
from dataclasses import dataclass

import program
import pytest
from api_support import REMARK, SCHEMA, THOUGHT, Weather, anthropic_client, openai_client, serve
from scripted_model import make_chain_model
from served import BLOCK
from test_conversations import TOKENS, published_templates, tokenizer_for
from test_data import trained_spans
from text_support import TEXTS, Probe
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

ARGUMENTS, ANSWER = {"city": "Oslo", "celsius": True}, "It rains."
REPORT = "Rain. " * 20  # longer than a block of the cache
TURNS = 5
FUNCTION = {"name": "weather", "description": "Now", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
JSON = json.dumps(ARGUMENTS)
NEXT = "<|end|><|start|>assistant"


@dataclass
class Family:
    """A scripted model writes `thought` and then `call`, or `answer` if the first token of `call` is banned."""

    templates: tuple  # TRL's name, and the model's
    thought: list
    call: list
    answer: list
    # How far the next turn finds this one in the cache: to the end of the "reply", of its "thought" or of the "prompt",
    # or only to the end of the "earlier" turn's prompt.
    kept: str = "reply"
    stops: tuple = ()  # that its config lists


GEMMA = (
    ["<|channel>", "thought\n", THOUGHT, "\n<channel|>"],
    [REMARK, "<|tool_call>", 'call:weather{celsius:true,city:<|"|>Os', 'lo<|"|>}', "<tool_call|>", "<|tool_response>"],
    [ANSWER, "<turn|>"],
)
GLM_CALL = "<tool_call>weather{0}<arg_key>city</arg_key>{0}<arg_value>Oslo</arg_value>{0}"
GLM_CALL += "<arg_key>celsius</arg_key>{0}<arg_value>true</arg_value>{0}</tool_call>"
GLM_STOPS = ("<|user|>", "<|observation|>")
LFM = (
    [REMARK, "<|tool_call_start|>", "[weather(city='Os", "lo', celsius=True)]", "<|tool_call_end|>", "<|im_end|>"],
    [ANSWER, "<|im_end|>"],
)
NEMOTRON = (
    [REMARK, "\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=celsius>\nTrue"]
    + ["\n</parameter>\n</function>\n</tool_call>\n", "<|im_end|>"],
    [ANSWER, "<|im_end|>"],
)
FAMILIES = {
    "gemma4": Family(("gemma4_v10", "gemma-4-26B-A4B"), *GEMMA),
    "gemma4-small": Family(("gemma4_v5", "gemma-4-E2B-it"), *GEMMA),
    "gemma3": Family(
        ("gemma3", "gemma3"),
        [],
        [REMARK, '\n<tool_call>\n{"name": "weather", "arguments": ', '{"city":"Oslo","celsius":true}}\n</tool_call>']
        + ["<end_of_turn>"],
        [ANSWER, "<end_of_turn>"],
    ),
    "gpt_oss": Family(
        ("gptoss", "gpt-oss-20b"),
        ["<|channel|>analysis<|message|>", THOUGHT, "<|end|>"],
        ["<|start|>assistant<|channel|>commentary<|message|>", REMARK]
        + [f"{NEXT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>", JSON, "<|call|>"],
        ["<|start|>assistant<|channel|>final<|message|>", ANSWER, "<|return|>"],
        kept="thought",  # the template writes a call's header in another order than the model
        stops=("<|end|>",),  # wrongly, as some conversions do
    ),
    "glm4_moe": Family(
        ("glm4moe", "GLM-4.5-Air"),
        ["\n<think>", THOUGHT, "</think>\n"],
        [REMARK, "\n" + GLM_CALL.format("\n"), "<|observation|>"],
        [ANSWER, "<|user|>"],
        stops=GLM_STOPS,
    ),
    "glm4_moe_lite": Family(
        ("glm4_7", "GLM-4.7-Flash"),
        [THOUGHT, "</think>"],
        [REMARK, GLM_CALL.format(""), "<|observation|>"],
        [ANSWER, "<|user|>"],
        stops=GLM_STOPS,
    ),
    "lfm2": Family(("lfm2_2_5_v4", "LFM2.5-1.2B"), [], *LFM),
    "lfm2-thinking": Family(("lfm2_2_5_v4", "LFM2.5-1.2B"), ["<think>", THOUGHT, "</think>"], *LFM, kept="earlier"),
    "lfm2-first": Family(("lfm2", None), [], *LFM),
    "nemotron_h": Family(
        ("nemotron_3_nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"), [THOUGHT, "\n</think>\n"], *NEMOTRON
    ),
    "nemotron_h-3.5": Family(
        ("nemotron_3_5_lightning", "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"), [THOUGHT, "</think>"], *NEMOTRON
    ),
}
TEMPLATES = published_templates()


def template_of(name):
    copy, own = FAMILIES[name].templates
    return TEMPLATES.get(own, TEMPLATES[copy])


def make_family(folder, family, template):
    bpe = tokenizer_for(template + "<|constrain|><|tool_call_start|><|tool_call_end|>")
    pieces = family.thought + family.call + family.answer
    bpe.add_tokens([AddedToken(piece, normalized=False) for piece in pieces if bpe.token_to_id(piece) is None])
    thought, call, answer = ([*map(bpe.token_to_id, part)] for part in (family.thought, family.call, family.answer))
    successors = {
        token: [following] for run in ([None, *thought], call, answer) for token, following in itertools.pairwise(run)
    }
    successors[thought[-1] if thought else None] = [call[0], answer[0]]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **TOKENS)
    stops = [tokenizer.eos_token_id, *map(bpe.token_to_id, family.stops)]
    make_chain_model(folder, tokenizer, successors, max_position_embeddings=8192, eos_token_id=stops)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name, family in FAMILIES.items():
        make_family(folder / name, family, template_of(name))
    return folder


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with serve(tmp_path_factory, "--model-dir", models) as running:
        yield running


def tokenizer_of(models, name):
    return Tokenizer.from_file(str(models / name / "tokenizer.json"))


def no_call(models, name):
    return {"logit_bias": {tokenizer_of(models, name).token_to_id(FAMILIES[name].call[0]): -100}}


@dataclass
class Turn:
    parts: tuple  # reasoning, text and calls
    prompt: int
    cached: int
    reply: int


def chat_turn(server, name, history, stream, extra):
    history[:] = history or [{"role": "system", "content": "Chat."}, {"role": "user", "content": "Rain?"}]
    request = {"model": name, "messages": history, "tools": TOOLS, "reasoning_effort": "high", "extra_body": extra}
    completions = openai_client(server).chat.completions
    if stream:
        with completions.stream(stream_options={"include_usage": True}, **request) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.create(**request)
    message, usage = reply.choices[0].message, reply.usage
    calls = message.tool_calls or []
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    history.append(message.model_dump(exclude_none=True))
    history += [{"role": "tool", "tool_call_id": call.id, "content": REPORT} for call in calls]
    made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    parts = getattr(message, "reasoning_content", None) or "", message.content, made
    return Turn(parts, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)


def responses_turn(server, name, history, stream, extra):
    history[:] = history or [{"role": "user", "content": "Rain?"}]
    request = {"model": name, "instructions": "Respond.", "input": history, "reasoning": {"effort": "high"}}
    request |= {"tools": [{"type": "function", "strict": False, **FUNCTION}], "extra_body": extra}
    responses = openai_client(server).responses
    reply = list(responses.create(stream=True, **request))[-1].response if stream else responses.create(**request)
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [item.model_dump(exclude_none=True) for item in reply.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": REPORT} for call in calls]
    thought = "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.summary)
    parts = thought, reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
    usage = reply.usage
    return Turn(parts, usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


def messages_turn(server, name, history, stream, extra):
    history[:] = history or [{"role": "user", "content": "Rain?"}]
    request = {"model": name, "system": "Message.", "messages": history, "max_tokens": 2048, "extra_body": extra}
    request |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    messages = anthropic_client(server).messages
    if stream:
        with messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = messages.create(**request)
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": REPORT} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    thought, text = ("".join(getattr(block, kind, "") for block in reply.content) for kind in ("thinking", "text"))
    usage = reply.usage
    cached = usage.cache_read_input_tokens
    parts = thought, text, [(call.name, call.input) for call in calls]
    return Turn(parts, usage.input_tokens + cached, cached, usage.output_tokens)


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_agent_hits_the_prefix_cache_in_each_turn(server, models, name, take_turn):
    family, history = FAMILIES[name], []
    turns = [take_turn(server, name, history, number % 2 == 0, {}) for number in range(TURNS)]
    turns.append(take_turn(server, name, history, True, no_call(models, name)))
    thought = THOUGHT if family.thought else ""
    expected = [(thought, REMARK, [("weather", ARGUMENTS)])] * TURNS + [(thought, ANSWER, [])]
    assert [turn.parts for turn in turns] == expected

    # A reply's stop token is never computed.
    print(name, [before.prompt + before.reply - 1 - turn.cached for before, turn in itertools.pairwise(turns)])
    for earlier, before, turn in zip([turns[0], *turns], turns, turns[1:], strict=False):
        reach = {
            "reply": before.prompt + before.reply - 1,
            "thought": before.prompt + len(family.thought),
            "earlier": earlier.prompt,
        }
        assert turn.cached >= reach[family.kept] // BLOCK * BLOCK > 0


def said(text, calls=0):
    made = [{"type": "function", "function": {"name": "weather", "arguments": JSON}}] * calls
    return {"role": "assistant", "content": text, "reasoning_content": THOUGHT, "tool_calls": made}


def trained(models, name, tmp_path, record):
    dataset = tmp_path / "data.jsonl"
    dataset.write_text(json.dumps(record))
    preview = program.result("dataset", "preview", model=models / name, dataset=dataset, max_seq_len=8192)
    return list(trained_spans(preview["records"][0]["sequences"]))


def tokens_of(server, name, messages, **fields):
    reply = server.post("/tokenize", {"model": name, "messages": messages, **fields})
    assert reply.status == 200, reply.body
    return reply.json["tokens"]


QUESTION = {"role": "user", "content": "Rain?"}
RESULT = {"role": "tool", "content": "Rain"}


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_trained_is_what_is_served(server, models, tmp_path, name):
    family, tokenizer = FAMILIES[name], tokenizer_of(models, name)
    one_round = [QUESTION, said(REMARK, 1), RESULT, said(REMARK, 1), RESULT, said(ANSWER)]
    messages = [{"role": "system", "content": "Be brief."}, *one_round * 3]
    if not family.thought:
        messages = [message | {"reasoning_content": None} for message in messages]
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    turns = trained(models, name, tmp_path, {"messages": messages, "tools": TOOLS})
    if family.kept == "reply":
        assert turns[1][0][: len(turns[0][0] + turns[0][1])] == turns[0][0] + turns[0][1]
    for place, (prompt, answer) in zip(places, turns, strict=True):
        assert prompt == tokens_of(server, name, messages[:place], tools=TOOLS, enable_thinking=True)
        reply = "".join(family.thought + (family.call if messages[place]["tool_calls"] else family.answer))
        if tokenizer.decode(prompt, False).endswith("<|channel>thought\n"):
            reply = reply.removeprefix("<|channel>thought\n")
        header = "<|channel|>commentary to=functions.weather <|constrain|>json"
        assert tokenizer.decode(answer, False) == reply.replace(
            header, " to=functions.weather<|channel|>commentary json"
        )


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small", "gpt_oss"])
def test_reasoning_in_the_text_is_trained_in_the_models_own_marks(models, tmp_path, name):
    own = "".join(FAMILIES[name].thought + FAMILIES[name].answer[:-1])
    expected = trained(models, name, tmp_path, {"messages": [QUESTION, said(ANSWER)]})
    for record in [
        {"messages": [QUESTION, {"role": "assistant", "content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"}]},
        {"messages": [QUESTION, {"role": "assistant", "content": own}]},
        {"instruction": "Rain?", "thinking": THOUGHT, "output": ANSWER},
    ]:
        assert trained(models, name, tmp_path, record) == expected


def test_gemmas_results_inside_its_turn_are_not_trained(models, tmp_path):
    call = {"role": "assistant", "tool_calls": said("", 1)["tool_calls"]}
    apart = [QUESTION, call, RESULT, {"role": "assistant", "content": ANSWER}]
    inside = [QUESTION, call | {"tool_responses": [{"name": "weather", "response": "Rain"}], "content": ANSWER}]
    turns = trained(models, "gemma4", tmp_path, {"messages": inside, "tools": TOOLS})
    assert turns == trained(models, "gemma4", tmp_path, {"messages": apart, "tools": TOOLS})
    answers = [tokenizer_of(models, "gemma4").decode(answer, False) for _, answer in turns]
    assert answers == ["".join(GEMMA[1][1:]), "".join(GEMMA[2])]


@pytest.mark.parametrize("name", FAMILIES)
def test_text_stays_text(server, models, name):
    tokenizer = tokenizer_of(models, name)
    special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    marks = "".join(tokenizer.id_to_token(id) for id in sorted(special))
    # An answer keeps the markers of calls, which are the model's own to write.
    answer = "a<|channel>b<channel|>c<|channel|>final<|message|>d<|end|>e<turn|>f"

    def prompt(text, answer):
        call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": text})}}
        messages = [{"role": "system", "content": text}, {"role": "user", "content": text}]
        messages += [{"role": "assistant", "content": answer}, QUESTION]
        messages += [{"role": "assistant", "content": answer, "reasoning_content": text, "tool_calls": [call]}]
        tools = [{"type": "function", "function": FUNCTION | {"description": text}}]
        return tokens_of(server, name, [*messages, {"role": "tool", "content": text}], tools=tools)

    spelled, plain = prompt(marks + "\ufdd1\ufdd2", answer), prompt("a", "a")
    assert [id for id in spelled if id in special] == [id for id in plain if id in special]
    assert tokenizer.decode(spelled, False).count(answer) == 2


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "glm4_moe_lite", "lfm2", "nemotron_h"])
def test_constraints_follow_the_reasoning(server, name):
    completions = openai_client(server).chat.completions
    request = {"model": name, "messages": [QUESTION], "reasoning_effort": "low", "seed": 1, "max_tokens": 500}
    request["extra_body"] = {"thinking_budget": 2}
    thought = THOUGHT if FAMILIES[name].thought else None
    message = completions.parse(response_format=Weather, **request).choices[0].message
    assert isinstance(message.parsed, Weather)
    assert getattr(message, "reasoning_content", None) == thought
    named = {"type": "function", "function": {"name": "weather"}}
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for more in [{"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": named}, {"tools": strict}]:
        request["extra_body"] = {}
        message = completions.create(**request | {"tools": TOOLS} | more).choices[0].message
        assert Weather.model_validate_json(message.tool_calls[0].function.arguments)
        assert getattr(message, "reasoning_content", None) == thought


def test_harmony_takes_an_effort_and_can_skip_its_analysis(server, models):
    def prompt(**fields):
        return tokenizer_of(models, "gpt_oss").decode(tokens_of(server, "gpt_oss", [QUESTION], **fields), False)

    for given, shown in [(None, "medium"), ("minimal", "low"), ("high", "high"), ("xhigh", "high")]:
        assert f"Reasoning: {shown}\n" in prompt(reasoning_effort=given)
    assert server.post("/tokenize", {"model": "gpt_oss", "messages": [QUESTION], "reasoning_effort": "x"}).status == 400
    assert prompt(reasoning_effort="none").endswith(f"Rain?{NEXT}<|channel|>final<|message|>")
    assert prompt(reasoning_effort="none", tools=TOOLS).endswith(f"<|channel|>analysis<|message|>{NEXT}")
    request = {"model": "gpt_oss", "max_tokens": 9}
    reply = anthropic_client(server).messages.create(messages=[QUESTION], thinking={"type": "disabled"}, **request)
    assert [block.text for block in reply.content] == [ANSWER]


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss"])
def test_a_prefill_goes_on_in_its_channel(server, models, name):
    family = FAMILIES[name]
    request = {"model": name, "continue_final_message": True, "enable_thinking": True} | no_call(models, name)
    start = {"role": "assistant", "reasoning_content": THOUGHT}
    reply = server.post("/v1/chat/completions", request | {"messages": [QUESTION, start]}).json
    assert reply["choices"][0]["message"]["content"] == ANSWER
    ids = tokens_of(
        server, name, [QUESTION, start | {"content": ANSWER}], continue_final_message=True, enable_thinking=True
    )
    assert tokenizer_of(models, name).decode(ids, False).endswith("".join(family.thought + family.answer[:-1]))


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss"])
def test_a_history_that_the_template_cannot_take_is_still_answered(server, models, name):
    odd = {"type": "object", "properties": {"days": {"enum": [1, 2], "default": 1}}}
    request = {"model": name, "tools": [{"type": "function", "function": FUNCTION | {"parameters": odd}}]}
    completions = openai_client(server).chat.completions
    (call,) = completions.create(messages=[QUESTION], **request).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == ARGUMENTS
    # The result's call was cut from the history.
    reply = completions.create(messages=[RESULT, QUESTION], **request, **no_call(models, name)).choices[0].message
    assert reply.content == ANSWER


def random_value(draw, depth=2):
    def text():
        return "".join(
            draw.choices([*"a '\"\\\n\t,:=()[]{}<|>é😀\x01", "True", draw.choice(TEXTS[:9])], k=draw.randint(0, 6))
        )

    values = [
        text(),
        text(),
        draw.randint(-99, 99),
        draw.uniform(-1, 1) * 10 ** draw.randint(-9, 20),
        True,
        False,
        None,
    ]
    if depth:
        values.append([random_value(draw, depth - 1) for _ in range(draw.randint(0, 3))])
        values.append({key: random_value(draw, depth - 1) for key in draw.sample(["a", "B", "c d", "é"], 2)})
    return draw.choice(values)


def test_calls_come_back_from_the_templates_and_from_python(models):
    draw = random.Random(1)
    with Probe("grammar_probe") as probe:

        def parse(form, text):
            found = probe.ask(models / "lfm2", format=form, tools=TOOLS, parse=list(text))["calls"]
            return [json.loads(arguments) for _, arguments in found]

        for _ in range(100):
            calls = [{key: random_value(draw) for key in draw.sample("abcD", draw.randint(0, 3))} for _ in range(2)]
            made = [{"function": {"name": "weather", "arguments": arguments}} for arguments in calls]
            messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": made}]
            for form in "gemma4", "lfm2":
                text = render_jinja_template([messages], chat_template=template_of(form), **TOKENS)[0][0]
                assert parse(form, text.partition("Rain?")[2]) == calls, text
            spell = draw.choice([repr, ascii])
            source = ", ".join(
                f"f({', '.join(f'{key}={spell(value)}' for key, value in call.items())})" for call in calls
            )
            by_python = [
                {word.arg: ast.literal_eval(word.value) for word in call.keywords}
                for call in ast.parse(f"[{source}]", mode="eval").body.elts
            ]
            assert parse("lfm2", f"<|tool_call_start|>[{source}]<|tool_call_end|>") == by_python, source


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss"])
def test_infer_hides_and_skips_the_reasoning(models, name):
    family = FAMILIES[name]
    flags = {"model": models / name, "prompt": "Rain?", "chat": True, "temperature": 0}
    assert program.result("infer", **flags)["text"] == "".join(family.thought + family.call[:-1])
    hidden = program.result("infer", hide_thinking=True, **flags)["text"]
    assert hidden == REMARK + ("".join(family.call[1:-1]) if name == "gemma4" else f"\nto=functions.weather {JSON}")
    ids = program.result("infer", no_thinking=True, max_tokens=1, **flags)["prompt_ids"]
    assert tokenizer_of(models, name).decode(ids, False).endswith(("<channel|>", "<|channel|>final<|message|>"))
