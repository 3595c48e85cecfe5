"""The real Claude Code and Codex finish a task on our server, with the settings that docs/api.md gives.

They and the server run in a network namespace that has only loopback, with a home and an environment of their own.
"""

import json
import os
import re
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
from scripted_model import make_scripted_model
from serving import PATIENCE, Server
from text_support import TEMPLATES, small_model
from transformers import AutoTokenizer

pytestmark = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="the agents are large; ./run test --long")

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
AGENTS = Path(os.environ.get("FERRULE_CACHE", USER_CACHE / "ferrule")) / "agents"
MANUAL = (Path(__file__).parents[2] / "docs/api.md").read_text()
CONTEXT = 60_000  # neither the manual's example nor a default of theirs
KEY = "a-made-up-key"
TASK, FOLLOW_UP = "Correct the note.", "What did you change?"
BEFORE, AFTER = "The heron is purple.", "The heron is grey."

# The prompt ends in the cue of the next step, but only if the steps before it left their traces in the history.
CUES = """
{%- set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | list %}
{%- set asked = messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join %}
{%- if not add_generation_prompt %}
{%- elif results and 'heron is purple' not in results[0] or results[1:] and 'image' not in results[1] %}<cue lost>
{%- elif results | length == 3 and 'What did you change?' in asked %}<cue 4>
{%- else %}<cue {{ results | length }}>
{%- endif %}"""


def scripted_agent(folder, calls):
    """It makes the three calls in turn, says "Finished", and answers the follow-up with "Remembered"."""
    tokenizer = AutoTokenizer.from_pretrained(small_model())
    answers = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    script = dict(enumerate([*answers, "[Finished]", "[Remembered]"])) | {"lost": "[Lost]"}
    pieces = [piece for cue, answer in script.items() for piece in (f"<cue {cue}>", answer, tokenizer.eos_token)]
    template = (TEMPLATES / "calling.jinja").read_text().rstrip() + CUES
    template = template.replace("<|open|>", "<|im_start|>").replace("<|close|>", tokenizer.eos_token)
    size = {"vocab_size": len(tokenizer) + len(pieces), "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    return make_scripted_model(folder, pieces, tokenizer=tokenizer, template=template, **size)


def png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(72))) + chunk(b"IEND", b"")
    )


class Workplace:
    def __init__(self, folder, enter):
        self.folder, self.enter = folder, enter
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.note, self.picture = self.project / "note.txt", self.project / "heron.png"
        self.note.write_text(BEFORE + "\n")
        self.picture.write_bytes(png())

    def serve(self, calls):
        self.server = Server(self.folder, "--model", scripted_agent(self.folder / "heron", calls), "--api-key", KEY)
        self.server.line[:0] = self.enter
        return self.server

    def settings(self, language, holding):
        """That block of the manual, filled in as it says."""
        blocks = re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
        [block] = [block for block in blocks if holding in block]
        filled = {"MODEL": "heron", "KEY": KEY, "65536": CONTEXT, "8000": self.server.port}
        return re.sub(rf"\b({'|'.join(filled)})\b", lambda word: str(filled[word[0]]), block)

    def run(self, *command, **variables):
        env = {"PATH": os.defpath, "HOME": str(self.home), "TMPDIR": str(self.folder), "LANG": "C.UTF-8"} | variables
        line = [*self.enter, *command]
        done = subprocess.run(
            line, cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def workplace(tmp_path):
    # The namespace lasts until cat's input is closed.
    holding = "unshare --map-root-user --net sh -c 'ip link set lo up && echo ready && exec cat'"
    with subprocess.Popen(f"exec {holding}", shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("no network namespace can be made here, and the agents are never run outside one")
        routes = Path(f"/proc/{holder.pid}/net/route").read_text().splitlines()[1:]
        assert Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        assert not routes
        yield Workplace(tmp_path, ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", "--net"])


def test_claude_code_reads_edits_and_resumes(workplace):
    note = {"file_path": str(workplace.note)}
    edit = note | {"old_string": BEFORE, "new_string": AFTER}
    with workplace.serve([("Read", note), ("Read", {"file_path": str(workplace.picture)}), ("Edit", edit)]):
        settings = workplace.settings("sh", "ANTHROPIC_BASE_URL").removesuffix("claude\n")
        quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"]

        def claude(*words):
            line = [AGENTS / "claude_agent_sdk/_bundled/claude", "--print", *words, "--allowedTools", "Read,Edit"]
            line += ["--output-format", "stream-json", "--verbose"]
            return workplace.run("sh", "-c", settings + 'exec "$@"', "sh", *line, **dict.fromkeys(quiet, "1"))

        *events, result = claude(TASK)
        assert result["result"] == "[Finished]"
        assert workplace.note.read_text() == AFTER + "\n"
        assert '"media_type": "image/png"' in json.dumps(events)
        assert [usage["contextWindow"] for usage in result["modelUsage"].values()] == [CONTEXT]

        resumed = claude(FOLLOW_UP, "--resume", result["session_id"])[-1]
        assert resumed["result"] == "[Remembered]"
        assert resumed["usage"]["cache_read_input_tokens"] > 10 * resumed["usage"]["input_tokens"]


def test_codex_reads_edits_and_resumes(workplace):
    patch = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
    calls = [
        ("exec_command", {"cmd": "cat note.txt", "login": False}),
        ("view_image", {"path": str(workplace.picture)}),
        ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND", "login": False}),
    ]
    with workplace.serve(calls):
        home = workplace.home / ".codex"
        home.mkdir()
        (home / "config.toml").write_text(workplace.settings("toml", "model_provider"))
        quiet = ["check_for_update_on_startup=false", "analytics.enabled=false", "feedback.enabled=false"]

        def codex(*words):
            line = [AGENTS / "codex_cli_bin/bin/codex", *(f"--config={setting}" for setting in quiet), "exec"]
            line += ["--sandbox", "workspace-write", "--skip-git-repo-check", "--json", *words]
            events = workplace.run(*line, FERRULE_API_KEY=KEY)
            items = [event["item"] for event in events if event["type"] == "item.completed"]
            return events[0]["thread_id"], [item["text"] for item in items if item["type"] == "agent_message"]

        thread, said = codex(TASK)
        assert said == ["[Finished]"]
        assert workplace.note.read_text() == AFTER + "\n"
        [session] = home.glob("sessions/**/*.jsonl")
        assert "data:image/png" in session.read_text()
        # It keeps a twentieth of the context in reserve.
        assert f'"model_context_window":{CONTEXT * 95 // 100}' in session.read_text()
        assert codex("resume", thread, FOLLOW_UP) == (thread, ["[Remembered]"])
