"""Results carry the tokenizer, template and stop tokens that were trained, and adapters bring their own."""

import json
import shutil
import subprocess

import program
import pytest
import reference
from conversions import edit_config
from serving import Server
from tiny_models import TEMPLATE
from transformers import AutoTokenizer, GenerationConfig

PAD, CLOSE = 0, 2
PLAIN = "{% for turn in messages %}[{{ turn.role }}] {{ turn.content }} {% endfor %}"
CHAT = [{"role": "user", "content": "What is 2 plus 3?"}]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def base(tiny, tmp_path):
    """It ends texts with another token than <|close|>, and has a template without that in tokenizer_config.json."""
    model = edit_config(shutil.copytree(tiny("llama"), tmp_path / "model"), eos_token_id=PAD)
    (model / "chat_template.jinja").unlink()
    edit_json(model / "generation_config.json", eos_token_id=PAD)
    edit_json(model / "tokenizer_config.json", eos_token="<|pad|>", chat_template=PLAIN, tokenizer_class=None)
    return model


@pytest.fixture
def template(tmp_path):
    (tmp_path / "marks.jinja").write_text(TEMPLATE)
    return tmp_path / "marks.jinja"


def assert_stops_at_the_mark(folder):
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert PLAIN not in (folder / "tokenizer_config.json").read_text()
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [PAD, CLOSE]


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_results_and_checkpoints_carry_them_although_the_base_is_gone(base, template, dataset, tmp_path, kind):
    out = tmp_path / "out"
    job = {"model": base, "dataset": dataset, "chat_template": template, "fine_tune_type": kind, "output": out}
    line = program.command("train", **job, max_steps=40, logging_steps=1, threads=1)
    with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        assert any("Training" in said for said in process.stderr)
        shutil.rmtree(base)
        template.unlink()
        process.communicate()
    assert process.returncode == 0
    assert_stops_at_the_mark(out)
    assert_stops_at_the_mark(out / "checkpoints/step_40")


def test_conversions_stop_at_the_end_mark(base, template, tiny, tmp_path):
    gguf = pytest.importorskip("gguf")
    adapter = reference.make_adapter(tiny("llama"), tmp_path / "adapter")
    shutil.copy(template, adapter / "chat_template.jinja")
    for name, flags in {
        "fused": {"lora": adapter},
        "mlx": {"chat_template": template, "format": "mlx"},
        "peft": {"lora": adapter, "format": "peft"},
    }.items():
        program.result("convert", model=base, **flags, output=tmp_path / name)
        assert_stops_at_the_mark(tmp_path / name)
    assert json.loads((tmp_path / "mlx/config.json").read_text())["eos_token_id"] == [PAD, CLOSE]

    edit_json(base / "generation_config.json", eos_token_id=[PAD, 7, 8, 9])
    program.result("fuse", model=base, lora=adapter, output=tmp_path / "fused.gguf")
    fields = {key: value.contents() for key, value in gguf.GGUFReader(tmp_path / "fused.gguf").fields.items()}
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [PAD, CLOSE]
    assert fields["tokenizer.chat_template"] == TEMPLATE


def test_the_server_gives_each_adapter_its_own(base, tiny, tmp_path):
    plain = reference.make_adapter(tiny("llama"), tmp_path / "plain")
    own = shutil.copytree(plain, tmp_path / "own")
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_tokens(["forty-two"])
    tokenizer.save_pretrained(own)
    (own / "generation_config.json").write_text('{"do_sample": false}')
    shutil.copy(base / "config.json", own)  # as some tools do
    word = tokenizer.convert_tokens_to_ids("forty-two")

    with Server(tmp_path, "--model", base, "--lora", f"plain={plain}", "--lora", f"own={own}") as server:

        def chat(name, **fields):
            return server.post(
                "/v1/chat/completions", {"model": name, "messages": CHAT, "max_tokens": 20, **fields}
            ).json

        for name, folder in (("plain", base), ("own", own)):
            ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, add_generation_prompt=True)[
                "input_ids"
            ]
            assert server.post("/tokenize", {"model": name, "messages": CHAT}).json["tokens"] == ids
            reason = chat(name, logit_bias={CLOSE: 100})["choices"][0]["finish_reason"]
            assert reason == ("stop" if name == "own" else "length")
        assert chat("own", seed=1)["choices"] == chat("own", seed=2)["choices"]
        assert chat("plain", seed=1)["choices"] != chat("plain", seed=2)["choices"]

        # The grammar lets the adapter's own token spell the answer, and its own stop token end it.
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "forty-two"}}}
        fields = {"response_format": schema, "logit_bias": {word: 100, CLOSE: 100}, "logprobs": True}
        [choice] = chat("own", **fields)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ('"forty-two"', "stop")
        assert "forty-two" in [entry["token"] for entry in choice["logprobs"]["content"]]
        assert chat("plain", **fields)["choices"][0]["message"]["content"] == '"forty-two"'
        assert len(server.worker_pids()) == 1


def test_the_servers_template_comes_before_all(base, template, tiny, tmp_path):
    expected = AutoTokenizer.from_pretrained(tiny("llama")).apply_chat_template(CHAT, add_generation_prompt=True)
    adapter = reference.make_adapter(tiny("llama"), tmp_path / "models/tuned")
    (adapter / "chat_template.jinja").write_text(PLAIN)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    shutil.copy(base / "config.json", adapter)
    with Server(tmp_path, "--model", base, "--model-dir", adapter.parent, "--chat-template", template) as server:
        for name in (base.name, "tuned"):
            assert server.post("/tokenize", {"model": name, "messages": CHAT}).json["tokens"] == expected["input_ids"]
