"""A real model learns tool calls from OpenAI's records, and makes them through OpenAI's SDK."""

import json
import os
import runpy
from pathlib import Path

import openai
import program
import pytest
from serving import Server

EXAMPLE = Path(__file__).parents[2] / "examples/tool_calls/requests_for_tools.py"


def score(client, model, records):
    """The shares of requests with one call of the right tool, and with the right arguments too."""
    tools = exact = 0
    for record in records:
        question, answer = record["messages"]
        wanted = answer["tool_calls"][0]["function"]
        reply = client.chat.completions.create(
            model=model, messages=[question], tools=record["tools"], temperature=0, max_tokens=48
        ).choices[0]
        calls = [call.function for call in reply.message.tool_calls or []]
        if reply.finish_reason == "tool_calls" and [call.name for call in calls] == [wanted["name"]]:
            tools += 1
            exact += calls[0].arguments.replace(" ", "") == wanted["arguments"].replace(" ", "")
    return tools / len(records), exact / len(records)


@pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="it trains for minutes; ./run test --long")
def test_a_tuned_model_calls_the_right_tool(real_model, tmp_path):
    make_requests = runpy.run_path(str(EXAMPLE))["make_requests"]
    dataset = tmp_path / "train.jsonl"
    dataset.write_text("".join(json.dumps(record) + "\n" for record in make_requests(320)))
    flags = {"batch_size": 4, "learning_rate": 1e-3, "warmup_steps": 5}
    trained = program.result("train", model=real_model, dataset=dataset, output=tmp_path / "tuned", **flags)

    unseen = make_requests(50, testing=True)
    with Server(tmp_path / "server", "--model", real_model, "--lora", f"tuned={tmp_path / 'tuned'}") as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        before, after = score(client, real_model.name, unseen), score(client, "tuned", unseen)
    print(f"{trained['tokens']} tokens; right tool and right arguments: before {before}, after {after}")
    assert after[0] >= 0.8
