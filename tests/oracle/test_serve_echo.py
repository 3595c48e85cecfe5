"""`echo` with `logprobs` gives the prompt's log-probabilities, as transformers computes them."""

import openai
import pytest
import reference
from served import LONG, complete, kill_worker, prompt
from serving import Server
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("echo"), "--model", model, "--device", "cpu") as started:
        yield started


def echo(server, prompts, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    options = {"model": "", "echo": True, "logprobs": 2, "max_tokens": 0, "temperature": 0} | fields
    return client.completions.create(prompt=prompts, **options)


def test_a_batch_of_token_ids_also_when_it_is_cached(server, model):
    prompts = [prompt(length, seed=length) for length in (1, 2, 65, 200)]
    complete(server, prompts[3])
    reply = echo(server, prompts)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (268, 0)
    theirs = reference.load(model)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        scores, expected = choice.logprobs, reference.log_probs(theirs, ids[:1], ids[1:])
        assert (len(scores.tokens), choice.finish_reason) == (len(ids), "length")
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        picked = [row[token].item() for row, token in zip(expected, ids[1:], strict=True)]
        assert scores.token_logprobs[1:] == pytest.approx(picked, abs=1e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx([row.max().item() for row in expected], abs=1e-4)


def test_offsets_count_the_characters_of_the_text(server, model):
    text = "What is 3 plus café 🙂?"
    [choice] = echo(server, text, max_tokens=3, extra_body={"ignore_eos": True}).choices
    spans = AutoTokenizer.from_pretrained(model)(text, return_offsets_mapping=True).offset_mapping
    assert choice.text.startswith(text)
    assert choice.logprobs.text_offset[: len(spans) + 1] == [*(start for start, _ in spans), len(text)]
    assert len(choice.logprobs.tokens) == len(spans) + 3


def test_a_stream_adds_up_to_the_whole_for_every_choice(server):
    options = {"n": 3, "max_tokens": 4, "temperature": 1, "seed": 5}
    prompts = [prompt(150), prompt(3)]
    chunks = [chunk.choices[0] for chunk in echo(server, prompts, stream=True, **options)]
    for choice in echo(server, prompts, **options).choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        for name in ("tokens", "text_offset", "token_logprobs"):
            joined = [item for chunk in own for item in getattr(chunk.logprobs, name)]
            assert joined == pytest.approx(getattr(choice.logprobs, name), abs=1e-4)
        assert len(choice.logprobs.tokens) > len(prompts[choice.index // 3])


def test_the_last_entry_is_the_answers_also_if_it_is_a_stop_token(server):
    [choice] = echo(server, prompt(5), max_tokens=1, logit_bias={"2": 100}).choices
    assert (choice.finish_reason, choice.logprobs.tokens[5:]) == ("stop", ["<|close|>"])


def test_too_many_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="a reply holds 1000000"):
        echo(server, prompt(400), n=128, logprobs=20)


def test_each_score_comes_once_though_the_worker_dies(tiny, tmp_path):
    ids = prompt(30_000)
    request = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
    with Server(tmp_path, "--model", tiny("llama", **LONG), "--device", "cpu") as server:
        with server.stream("/v1/completions", request | {"stream": True}) as stream:
            server.wait_for(lambda status: status["totals"]["prefilled_tokens"] > 0)
            kill_worker(server)
            chunks = [event.json["choices"][0] for event in stream if event.data != "[DONE]"]
        scores = [score for chunk in chunks for score in chunk["logprobs"]["token_logprobs"]]
        assert len(scores) == len(ids)
        start = server.post("/v1/completions", request | {"prompt": ids[:8000]}).json["choices"][0]
        assert scores[:8000] == pytest.approx(start["logprobs"]["token_logprobs"], abs=1e-4)
