"""Anthropic's API, through its own SDK."""

import anthropic
import pytest
from api_support import ARGUMENTS, CONTEXT, HI, REMARK, SCHEMA, THOUGHT, TOO_LONG, Weather, anthropic_client, serve

TOOLS = [{"name": "weather", "description": "Now", "input_schema": SCHEMA}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
SEEDED = {"model": "random", "max_tokens": 4096, "extra_body": {"seed": 1}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve(tmp_path_factory) as server:
        yield anthropic_client(server)


def prompt_size(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_tool_round_trip(client):
    request = {"model": "scripted", "tools": TOOLS, "thinking": THINKING}
    with client.messages.stream(messages=HI, max_tokens=4096, **request) as stream:
        assert "".join(stream.text_stream) == REMARK
        streamed = stream.get_final_message()
    whole = client.messages.create(messages=HI, max_tokens=4096, **request)
    for message in streamed, whole:
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == (THOUGHT, REMARK, "weather", ARGUMENTS)
        assert thinking.signature
        assert message.stop_reason == "tool_use"
        assert prompt_size(message.usage) == client.messages.count_tokens(messages=HI, **request).input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    history = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    again = client.messages.create(messages=history, max_tokens=2, **request)
    assert prompt_size(again.usage) > prompt_size(whole.usage) + whole.usage.output_tokens
    assert again.stop_reason == "max_tokens"


def test_claude_codes_changing_header_does_not_spoil_the_cache(client):
    def ask(mark):
        system = [f"x-anthropic-billing-header: cch={mark};", "1234567890" * 30]
        blocks = [{"type": "text", "text": text} for text in system]
        with client.beta.messages.stream(model="scripted", system=blocks, messages=HI, max_tokens=1) as stream:
            return stream.get_final_message().usage

    first, second = ask("aaaaa"), ask("bbbbb")
    assert first.cache_read_input_tokens < 50
    assert second.cache_read_input_tokens > 200
    assert prompt_size(second) == prompt_size(first)


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_call_can_be_forced(client, choice):
    (call,) = client.messages.create(messages=HI, tools=TOOLS, tool_choice=choice, **SEEDED).content
    assert Weather.model_validate(call.input)


def test_structured_output(client):
    assert isinstance(client.messages.parse(messages=HI, output_format=Weather, **SEEDED).parsed_output, Weather)


def test_a_prefill_is_continued_up_to_a_stop_sequence(client):
    history = [*HI, {"role": "assistant", "content": "I will"}]
    message = client.messages.create(model="scripted", messages=history, stop_sequences=["k.\n<"], max_tokens=99)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" loo", "stop_sequence", "k.\n<")


def test_an_overflow_has_the_words_that_claude_code_looks_for(client):
    length = client.messages.count_tokens(model="random", messages=TOO_LONG).input_tokens
    for stream in False, True:
        with pytest.raises(anthropic.BadRequestError) as refusal:
            client.messages.create(messages=TOO_LONG, stream=stream, **SEEDED)
        message = f"prompt is too long: {length} tokens > {CONTEXT} maximum"
        assert refusal.value.body == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def test_models_and_errors(client):
    assert {model.id: model.max_input_tokens for model in client.models.list()} == {
        "random": CONTEXT,
        "scripted": CONTEXT,
    }
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("absent")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(messages=HI, **SEEDED)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match="image"):
        client.messages.create(messages=[{"role": "user", "content": [image]}], **SEEDED)


def test_a_full_context_is_named(client):
    nearly_full = [{"role": "user", "content": "7" * (CONTEXT - 100)}]
    message = client.messages.create(
        model="random", messages=nearly_full, max_tokens=500, extra_body={"ignore_eos": True}
    )
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_size(message.usage) + message.usage.output_tokens == CONTEXT
