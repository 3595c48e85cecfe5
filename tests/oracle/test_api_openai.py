"""OpenAI's APIs, through its own SDK."""

import json
import re

import openai
import pytest
import torch
from api_support import ARGUMENTS, CONTEXT, HI, REMARK, SCHEMA, THOUGHT, TOO_LONG, Weather, models, openai_client, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

FUNCTION = {"name": "weather", "description": "Now", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", "strict": False, **FUNCTION}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = models(tmp_path_factory) / "random"
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def test_chat_gives_the_tokens_and_logprobs_of_transformers(client, reference):
    model, tokenizer = reference
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = prompt["input_ids"].shape[1]
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=8)
    best = model(ids).logits[0, length - 1 : -1].log_softmax(-1).topk(2).values

    request = {
        "model": "random",
        "messages": HI,
        "temperature": 0,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert whole.choices[0].message.content == tokenizer.decode(ids[0, length:])
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert whole.choices[0].finish_reason == choices[-1].finish_reason == "length"
    for usage in whole.usage, chunks[-1].usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (length, 8)
    streamed = [score for choice in choices if choice.logprobs for score in choice.logprobs.content]
    for scores in whole.choices[0].logprobs.content, streamed:
        given = torch.tensor([[each.logprob for each in score.top_logprobs] for score in scores])
        torch.testing.assert_close(given, best, atol=1e-4, rtol=0)
        spelled = bytes(byte for score in scores for byte in score.bytes)
        assert spelled.decode(errors="replace") == whole.choices[0].message.content


def test_choices_differ_and_a_seed_repeats_them(client):
    def sample(**options):
        reply = client.chat.completions.create(model="random", messages=HI, temperature=1, max_tokens=12, **options)
        return [choice.message.content for choice in reply.choices]

    three = sample(n=3, seed=5)
    assert len(set(three)) == 3
    assert sample(n=3, seed=5) == three
    assert sample(seed=5) == three[:1]
    assert sample() != sample()


def test_completions_take_texts_ids_stops_and_a_bias(client, reference):
    _, tokenizer = reference
    options = {"model": "random", "temperature": 0, "max_tokens": 6}
    texts = [choice.text for choice in client.completions.create(prompt=["What is", "Adding"], **options).choices]
    assert client.completions.create(prompt=tokenizer.encode("Adding"), **options).choices[0].text == texts[1]
    assert client.completions.create(prompt="Adding", echo=True, **options).choices[0].text == "Adding" + texts[1]
    sevens = {"prompt": "Adding", "logit_bias": {str(tokenizer.encode("7")[0]): 100}, **options}
    scored = client.completions.create(logprobs=1, **sevens).choices[0]
    assert (scored.text, scored.logprobs.tokens, scored.logprobs.text_offset) == ("777777", ["7"] * 6, [*range(6)])
    stopped = client.completions.create(stop="777", **sevens)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == (
        "",
        "stop",
        3,
    )
    # The SDK's type for a chunk wrongly demands a finish_reason.
    chunks = openai.OpenAI(base_url=client.base_url, api_key="secret").completions.create(stream=True, **sevens)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "777777"


def test_a_chat_tool_round_trip(client, server):
    with client.chat.completions.stream(
        model="scripted", messages=HI, tools=[openai.pydantic_function_tool(Weather, name="weather")]
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = client.chat.completions.create(model="scripted", messages=HI, tools=TOOLS).choices[0]
    for choice in streamed, whole:
        (call,) = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, REMARK)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
        assert choice.finish_reason == "tool_calls"

    history = [*HI, whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    again = client.chat.completions.create(model="scripted", messages=history, tools=TOOLS)
    assert again.usage.prompt_tokens_details.cached_tokens > 0
    tokens = server.post("/tokenize", {"model": "scripted", "messages": history, "tools": TOOLS}).json["tokens"]
    assert len(tokens) == again.usage.prompt_tokens
    prompt = server.post("/detokenize", {"model": "scripted", "tokens": tokens}).json["prompt"]
    assert json.dumps(ARGUMENTS, ensure_ascii=False) in prompt
    assert "<tool_response>\nRain" in prompt


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_call_can_be_forced(client, choice):
    reply = client.chat.completions.create(
        model="random",
        messages=HI,
        tools=TOOLS,
        tool_choice=choice,
        parallel_tool_calls=False,
        seed=1,
        extra_body=NO_THINKING,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert Weather.model_validate_json(call.function.arguments)


def test_structured_output(client):
    options = {"model": "random", "extra_body": NO_THINKING | {"seed": 1}}
    assert client.chat.completions.parse(messages=HI, response_format=Weather, **options).choices[0].message.parsed
    assert isinstance(client.responses.parse(input="Hi", text_format=Weather, **options).output_parsed, Weather)
    for structure, pattern in [
        ({"regex": r"[0-9]{3}-[ab]"}, r"[0-9]{3}-[ab]"),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"choice": ['say "ä"', "a\\b"]}, r'say "ä"|a\\b'),
    ]:
        extra = NO_THINKING | {"structured_outputs": structure}
        reply = client.chat.completions.create(model="random", messages=HI, extra_body=extra)
        assert re.fullmatch(pattern, reply.choices[0].message.content)


def test_a_thinking_budget_ends_the_reasoning_under_a_schema_too(client):
    history = [*HI, {"role": "assistant", "reasoning_content": "So"}]
    extra = {"thinking_budget": 5, "continue_final_message": True}
    reply = client.chat.completions.parse(
        model="random", messages=history, response_format=Weather, n=2, seed=1, extra_body=extra
    )
    assert all(choice.message.reasoning_content and choice.message.parsed for choice in reply.choices)
    cut = client.chat.completions.create(model="scripted", messages=HI, tools=TOOLS, extra_body={"thinking_budget": 2})
    assert (cut.choices[0].message.reasoning_content, cut.choices[0].message.content) == ("Let me", REMARK)


def test_a_responses_tool_round_trip(client):
    request = {"model": "scripted", "instructions": "Be brief.", "tools": [*RESPONSE_TOOLS, {"type": "web_search"}]}
    with client.responses.stream(input=HI, **request) as stream:
        streamed = stream.get_final_response()
    whole = client.responses.create(input=HI, **request)
    for response in streamed, whole:
        reasoning, _, call = response.output
        assert (reasoning.summary[0].text, response.output_text) == (THOUGHT, REMARK)
        assert (call.name, json.loads(call.arguments), response.status) == ("weather", ARGUMENTS, "completed")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    again = client.responses.create(input=[*HI, *whole.output, result], max_output_tokens=2, **request)
    assert again.usage.input_tokens > whole.usage.total_tokens
    assert (again.status, again.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_stored_response_gives_the_prompt_of_one_sent_again(client):
    request = {"model": "scripted", "tools": RESPONSE_TOOLS}
    with client.responses.stream(input="Hi", instructions="Only for this turn.", **request) as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    output = [item.to_dict() for item in first.output]

    def prompt_tokens(items, **more):
        return client.responses.create(input=items, **request, **more).usage.input_tokens

    expected = prompt_tokens([*HI, *output, result])
    second = client.responses.create(input=[result], previous_response_id=first.id, **request)
    assert (second.usage.input_tokens, second.previous_response_id) == (expected, first.id)
    for kind in {"type": "item_reference"}, {}:
        assert prompt_tokens([*HI, *({"id": item.id, **kind} for item in first.output), result]) == expected

    again = result | {"call_id": second.output[-1].call_id}
    whole = prompt_tokens([*HI, *output, result, *second.output, again])
    assert prompt_tokens([again], previous_response_id=second.id) == whole

    unstored = client.responses.create(input="Hi", store=False, **request)
    with pytest.raises(openai.BadRequestError, match=unstored.id) as refusal:
        prompt_tokens("And?", previous_response_id=unstored.id)
    assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match=unstored.output[0].id):
        prompt_tokens([{"id": unstored.output[0].id}, *HI])


def test_truncation_drops_the_fewest_of_the_oldest_turns(client):
    def prompt_tokens(items, **more):
        request = {"model": "random", "instructions": "Be brief.", "max_output_tokens": 1}
        return client.responses.create(input=items, **request, **more).usage.input_tokens

    sizes = [CONTEXT * 200, 10, CONTEXT // 2, CONTEXT // 2, CONTEXT // 4, 20, 30]
    turns = [{"role": ("user", "assistant")[i % 2], "content": "7" * size} for i, size in enumerate(sizes)]
    assert prompt_tokens(turns, truncation="auto") == prompt_tokens(turns[3:])
    assert prompt_tokens(turns[4:], truncation="auto") == prompt_tokens(turns[4:])
    for items, truncation in (turns[2:], "disabled"), (turns[4:] + TOO_LONG, "auto"):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            prompt_tokens(items, truncation=truncation)


def test_embeddings_are_the_last_hidden_state(client, reference):
    model, tokenizer = reference
    texts = ["What is 1 plus 2?", "Adding"]
    states = torch.stack(
        [model.model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts]
    )
    usual = openai.OpenAI(base_url=client.base_url, api_key="secret")  # which asks for base64, and decodes it
    for sdk, options in (usual, {}), (client, {"encoding_format": "float"}), (usual, {"dimensions": 16}):
        reply = sdk.embeddings.create(model="random", input=texts, **options)
        expected = torch.nn.functional.normalize(states[:, : options.get("dimensions")])
        torch.testing.assert_close(torch.tensor([item.embedding for item in reply.data]), expected, atol=1e-4, rtol=0)
        assert reply.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in texts)


def test_an_overflow_has_the_shape_that_agents_look_for(client, reference):
    _, tokenizer = reference
    length = len(tokenizer.apply_chat_template(TOO_LONG, add_generation_prompt=True, return_dict=False))
    for stream in False, True:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model="random", messages=TOO_LONG, stream=stream)
        assert refusal.value.body == {
            "message": f"This model's maximum context length is {CONTEXT} tokens. "
            f"However, your messages resulted in {length} tokens.",
            "type": "invalid_request_error",
            "param": "messages",
            "code": "context_length_exceeded",
        }
    # The SDK's list of codes lacks the one that Codex waits for.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="secret")
    *_, last = lenient.responses.create(model="random", input=TOO_LONG, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_errors_are_the_sdks_own(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="../random", messages=HI)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Origin": "http://other.test"})
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="random", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="the pattern"):
        client.chat.completions.create(model="random", messages=HI, stream=True, extra_body={"guided_regex": "("})
    with pytest.raises(openai.APIStatusError, match="413"):
        client.completions.create(model="random", prompt="x" * (17 << 20))


def test_models_and_metrics(client, server):
    assert {model.id: model.max_model_len for model in client.models.list()} == {"random": CONTEXT, "scripted": CONTEXT}
    assert client.models.retrieve("random").context_length == CONTEXT
    for probe in "/api/v1/models", "/api/tags", "/v1/props", "/props", "/version":
        assert server.get(probe).json["error"]["code"] == "not_found"

    def metric(name):
        found = re.search(f"^ferrule_{re.escape(name)} (.*)$", server.get("/metrics").body.decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    names = ['generated_tokens_total{model="random"}', 'requests_total{route="/v1/completions",status="200"}']
    names.append("time_to_first_token_seconds_count")
    before = [metric(name) for name in names]
    client.completions.create(model="random", prompt="Hi", max_tokens=3, extra_body={"ignore_eos": True})
    assert [metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [3, 1, 1]
    assert metric('model_loaded{model="random"}') == 1


def test_a_real_model_calls_a_tool_and_reads_its_result(tmp_path_factory, real_model):
    with serve(tmp_path_factory, "--model", real_model, "--max-context", 1024) as server:
        client = openai_client(server)
        options = {"model": client.models.list().data[0].id, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        history = [{"role": "user", "content": "What is the weather in Oslo?"}]
        forced = {"type": "function", "function": {"name": "weather"}}
        message = client.chat.completions.create(messages=history, tool_choice=forced, **options).choices[0].message
        (call,) = message.tool_calls
        assert Weather.model_validate_json(call.function.arguments).city == "Oslo"
        history += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}]
        assert (
            "17"
            in client.chat.completions.create(messages=history, tool_choice="none", **options)
            .choices[0]
            .message.content
        )
