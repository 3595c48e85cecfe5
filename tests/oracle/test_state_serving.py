"""Models with sliding windows or recurrent layers answer as transformers does, whatever the cache spares them."""

import json
import random

import program
import pytest
import reference
import torch
from served import BLOCK, Answer, body, complete, complete_all, endless, kill_worker, loaded_worker, prompt
from serving import Server
from stages import job_for, reward_program
from tiny_models import make_tokenizer

PROMPTS = [prompt(length, seed) for seed, length in enumerate([240, 3, 64, 130, 17, 170])]
NO_DISK = ["--paged-ssd-cache-max-size", "0"]
# Like Qwen's, it opens the answer's reasoning, and shows none for earlier answers.
REWRITING = (
    "{% for turn in messages %}<|open|>{{ turn.role }}\n{{ turn.content.split('</think>')[-1] }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n<think>\n{% endif %}"
)


# Recurrent and full layers, then windows and full layers with shared keys, then windows alone.
@pytest.fixture(params=["qwen3_5", "gemma4", "mistral"])
def model(request, tiny):
    return tiny(request.param)


def serve(folder, model, *flags, device="cpu"):
    return Server(folder, "--model", model, "--device", device, "--dtype", "float32", *flags)


def assert_greedy(answer, network, ids):
    """The answer has the log-probabilities of transformers' likeliest tokens."""
    tokens = network.generate(
        torch.tensor([ids]), do_sample=False, max_new_tokens=len(answer.tokens), eos_token_id=None
    )[0, len(ids) :].tolist()
    expected = reference.picked(reference.log_probs(network, ids, tokens), tokens)
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_from_each_tier_as_transformers(model, tmp_path, device):
    def assert_comes_from(tier):
        before = server.status()["totals"][tier]
        answer = complete(server, PROMPTS[0], 8)
        answer.assert_same(first)
        assert answer.cached == server.status()["totals"][tier] - before >= 3 * BLOCK

    flags = ["--kv-cache-tokens", 6 * BLOCK, "--hot-cache-max-size", "128MiB", "--max-concurrent-requests", 1]
    with serve(tmp_path, model, *flags, device=device) as server:
        first = complete(server, PROMPTS[0], 8)
        assert_comes_from("device_hits")
        for seed in range(5):
            complete(server, prompt(6 * BLOCK - 20, seed=99 + seed), 1)
        assert_comes_from("memory_hits")
    with serve(tmp_path, model, *flags, device=device) as server:
        assert_comes_from("disk_hits")
    assert_greedy(first, reference.load(model), PROMPTS[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_in_a_batch_and_after_preemption(model, tmp_path, ranks, request):
    if ranks > 1:
        request.getfixturevalue("processes")
    with serve(tmp_path / "alone", model, "--no-cache") as server:
        expected = [complete(server, ids, 100) for ids in PROMPTS]
    flags = ["--kv-cache-tokens", 8 * BLOCK, "--hot-cache-max-size", "1MiB", *(["--ranks", ranks] if ranks > 1 else [])]
    for _ in range(2):  # the second server finds the first one's files
        with serve(tmp_path, model, *flags) as server:
            for answer, wanted in zip(complete_all(server, PROMPTS, 100), expected, strict=True):
                answer.assert_same(wanted)
            totals = server.status()["totals"]
    assert totals["preemptions"] > 0
    assert totals["disk_hits"] > 0


def test_after_the_death_of_the_worker(tiny, tmp_path, device):
    model = tiny("qwen3_5-odd", max_position_embeddings=131072)
    with serve(tmp_path, model, device=device) as server, endless(server, PROMPTS[0]) as stream:
        answer = Answer().read(stream, 70)
        kill_worker(server)
        loaded_worker(server, restarts=1)
        status = server.status()
        before = status["totals"]["generated_tokens"] - status["workers"][0]["generated_tokens"]
        answer.read(stream, before + 20)
    with serve(tmp_path / "alone", model, "--no-cache", device=device) as server:
        answer.assert_same(complete(server, PROMPTS[0], before + 20))


def words(count, seed):
    draw = random.Random(seed)
    return " ".join(f"plus {draw.randrange(100)}" for _ in range(count))


def test_turns_and_conversations_compute_what_is_new(model, tmp_path):
    template = tmp_path / "rewriting.jinja"
    template.write_text(REWRITING)
    system = {"role": "system", "content": words(150, 0)}

    def ask(messages):
        """The tokens of the prompt, and those that were computed."""
        reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 70, "temperature": 0})
        usage = reply.json["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    with serve(tmp_path, model, "--chat-template", template, *NO_DISK) as server:
        messages = [system, {"role": "user", "content": words(70, 1)}]
        known, _ = ask(messages)
        question = len(make_tokenizer().encode(words(70, 2))) + 40  # with the marks around it
        assert known > 8 * BLOCK + question
        assert ask([system, {"role": "user", "content": words(70, 2)}])[1] <= question + BLOCK
        for turn in range(4):
            messages.append({"role": "assistant", "content": "Hmm.</think>" + words(3, turn)})
            messages.append({"role": "user", "content": words(5 + 3 * turn, turn)})
            length, computed = ask(messages)
            assert computed <= length - known + 2 * BLOCK
            known = length


def test_choices_adapters_and_an_8_bit_cache(tiny, tmp_path, device):
    model = tiny("qwen3_5-odd")
    modules = ["in_proj_qkv", "out_proj", "v_proj"]
    adapter = reference.make_adapter(model, tmp_path / "adapter", target_modules=modules, lora_alpha=100)
    with serve(tmp_path, model, "--lora", f"tuned={adapter}", *NO_DISK, device=device) as server:
        plain = complete(server, PROMPTS[0], 8, model=model.name)
        before = server.status()["totals"]["prefilled_tokens"]
        choices = server.post("/v1/completions", body(PROMPTS[0], 8, model="tuned", n=12)).json["choices"]
        assert server.status()["totals"]["prefilled_tokens"] - before == 240 + 11 * (240 - 3 * BLOCK)
    answers = [Answer() for _ in choices]
    for answer, choice in zip(answers, choices, strict=True):
        answer.add(choice)
        answer.assert_same(answers[0])
    assert_greedy(answers[0], reference.load(model, adapter=adapter), PROMPTS[0])

    with serve(tmp_path, model, "--kv-bits", 8, *NO_DISK, device=device) as server:
        first, again = complete(server, PROMPTS[0], 8), complete(server, PROMPTS[0], 8)
    assert again.cached == 3 * BLOCK
    again.assert_same(first)
    assert 0 < abs(first.logprobs[0] - plain.logprobs[0]) < 0.05


def test_a_prompts_scores_on_ranks_with_one_kind_of_layer_each(tiny, tmp_path, processes):
    model = tiny("qwen3_5-odd")
    ids = prompt(700)
    with serve(tmp_path, model, "--ranks", 3) as server:
        complete(server, ids, 1)
        scores = server.post("/v1/completions", body(ids, 0, echo=True)).json["choices"][0]["logprobs"]
    expected = reference.picked(reference.log_probs(reference.load(model), ids[:1], ids[1:]), ids[1:])
    assert scores["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_grpo_samples_from_the_recurrent_model_that_it_trains(tiny, tmp_path, device):
    model = tiny("qwen3_5")
    job = job_for("grpo", model, tmp_path)
    question = words(40, 0)
    job["dataset"].write_text("".join(json.dumps({"prompt": question}) + "\n" for _ in range(4)))
    log = tmp_path / "samples.jsonl"
    job["reward"] = reward_program(
        tmp_path / "log.py", f"print(json.dumps(samples), file=open({str(log)!r}, 'a'))\nprint('1\\n' * len(samples))"
    )
    common = {"device": device, "dtype": "float32", "top_k": 1, "threads": 1}
    program.result("grpo", **job | common, max_steps=2, output=tmp_path / "out")
    expected = program.result("infer", model=model, prompt=question, chat=True, max_tokens=12, **common)["text"]
    samples = [sample["completion"] for line in log.read_text().splitlines() for sample in json.loads(line)]
    assert samples == [expected] * 12
