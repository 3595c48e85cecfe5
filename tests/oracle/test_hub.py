"""Downloads from a mock hub, and the cache that Ferrule shares with huggingface_hub."""

import contextlib
import fcntl
import json
import random
import resource
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import program
import pytest
from mock_hub import REPO, MockHub

PROBE = program.BUILD.absolute() / "bin/weights_probe"
WEIGHTS = "model.safetensors"
SIZE = 400_000
DESCRIPTION = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"version": "1.0"}',
    "chat_template.jinja": b"",
    "additional_chat_templates/tool use.jinja": b"{{ tools }}",
}
NEEDED = DESCRIPTION | {WEIGHTS: random.Random(0).randbytes(SIZE)}
UNNEEDED = {"README.md": b"hello", "pytorch_model.bin": b"pickle", "onnx/config.json": b"{}"}


class User:
    """Someone with an empty home folder, whose hub is the mock."""

    def __init__(self, hub, home):
        self.home = home
        self.repo = home / ".cache/huggingface/hub/models--org--model"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}

    def start(self, model=REPO, wanted="all", preexec_fn=None, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "preexec_fn": preexec_fn}
        return subprocess.Popen(
            [PROBE, "resolve", model, wanted], env=self.environment | variables, cwd=self.home, **pipes
        )

    def resolve(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def error(self, status, *arguments, **options):
        process = self.start(*arguments, **options)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == status, errors
        return errors.splitlines()[-1]

    def python(self, code, **variables):
        command = [sys.executable, "-c", "from huggingface_hub import *\n" + code]
        environment = self.environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"} | variables
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def finish(process):
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    return Path(output)


def await_line(process, start):
    assert any(line.startswith(start) for line in process.stderr)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub():
    mock = MockHub(NEEDED | UNNEEDED)
    yield mock
    mock.close()


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path)


def test_downloads_only_what_is_needed_and_only_once(hub, user):
    assert contents(user.resolve(wanted="description")) == DESCRIPTION
    process = user.start()
    await_line(process, f"progress {WEIGHTS} {SIZE} {SIZE}")
    assert contents(finish(process)) == NEEDED
    hub.requests.clear()
    assert user.resolve() == user.repo / "snapshots" / hub.commit
    assert [request.path for request in hub.requests] == [f"/api/models/{REPO}/revision/main"]


def test_downloads_the_shards_that_the_index_names(hub, user):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    needed = DESCRIPTION | {"model.safetensors.index.json": index, "1.safetensors": b"1", "2.safetensors": b"2"}
    hub.files = needed | {"consolidated.safetensors": b"12"}
    snapshot = user.resolve()
    assert contents(snapshot) == needed
    (snapshot / "2.safetensors").resolve().unlink()
    assert "nor complete in the cache" in user.error(2, HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == needed


@pytest.mark.parametrize("name", ["adapter_model", "adapters", "lora_weights"], ids=["peft", "mlx-lm", "pmetal"])
def test_downloads_an_adapter(hub, user, name):
    hub.files = {"adapter_config.json": b"{}", f"{name}.safetensors": b"lora"}
    assert contents(user.resolve()) == hub.files
    assert contents(user.resolve(HF_HUB_OFFLINE="1")) == hub.files


def test_huggingface_hub_uses_our_download(hub, user):
    snapshot = user.resolve()
    found = user.python(f"print(hf_hub_download('{REPO}', '{WEIGHTS}'))")
    assert (found, hub.downloads()) == (str(snapshot / WEIGHTS), [None])
    scan = "cache = scan_cache_dir(); (repo,) = cache.repos; print(cache.warnings, list(repo.refs), repo.nb_files)"
    offline = user.python(f"print(snapshot_download('{REPO}')); {scan}", HF_HUB_OFFLINE="1")
    assert offline == f"{snapshot}\n[] ['main'] {len(NEEDED)}"


def test_we_use_the_download_of_huggingface_hub(hub, user):
    user.python(f"for name in {list(NEEDED)}: hf_hub_download('{REPO}', name)")
    hub.requests.clear()
    assert contents(user.resolve(HF_HUB_OFFLINE="yes")) == NEEDED
    assert not hub.requests
    hub.commit = "b" * 40  # a new commit with the same content needs only new links
    assert contents(user.resolve()) == NEEDED
    assert not hub.downloads()
    assert (user.repo / "refs/main").read_text() == hub.commit


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut"], [None, "bytes=200000-"]),
        (["stall"], [None, "bytes=200000-"]),
        (["cut", "no range"], [None, "bytes=200000-"]),
        (["busy", "busy"], [None] * 3),
        (["corrupt"], [None] * 2),
        (["cut"] * 8, [None] + [f"bytes={SIZE - -(-SIZE // 2**cuts)}-" for cuts in range(1, 9)]),
    ],
)
def test_outlasts_a_bad_connection(hub, user, faults, ranges):
    hub.faults[WEIGHTS] = faults
    assert contents(user.resolve(HF_HUB_DOWNLOAD_TIMEOUT="3")) == NEEDED
    assert hub.downloads() == ranges


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (WEIGHTS, "corrupt", "does not match its checksum"),
        ("tokenizer.json", "corrupt", "does not match its checksum"),
        (WEIGHTS, "busy", "HTTP status 503; gave up after 6 attempts"),
        (WEIGHTS, "long", "longer than the 400000 bytes announced"),
        (WEIGHTS, "loop", "redirects more than 10 times"),
    ],
)
def test_gives_up_without_leaving_a_bad_file(hub, user, name, fault, message):
    hub.faults[name] = [fault] * 20
    assert message in user.error(1, HF_HUB_DOWNLOAD_TIMEOUT="0.5")
    assert not (user.repo / "blobs" / hub.tag(name)).exists()
    hub.faults.clear()
    assert contents(user.resolve()) == NEEDED


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_resumes_after_a_signal(hub, user, stop, status):
    hub.faults[WEIGHTS] = ["stall"]
    process = user.start()
    await_line(process, f"progress {WEIGHTS} {SIZE // 2} ")
    process.send_signal(stop)
    process.communicate(timeout=60)
    assert process.returncode == status
    assert contents(user.resolve()) == NEEDED
    assert hub.downloads() == [None, "bytes=200000-"]


def test_resumes_after_a_failed_write(hub, user):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "cannot write" in user.error(1, preexec_fn=limit_file_size)
    assert contents(user.resolve()) == NEEDED
    assert hub.downloads() == [None, "bytes=1000-"]


def test_two_processes_share_one_download(hub, user):
    hub.faults[WEIGHTS] = ["stall"]
    first = user.start()
    await_line(first, f"progress {WEIGHTS} {SIZE // 2} ")
    second = user.start()
    await_line(second, "waiting for another process")
    hub.released.set()
    assert contents(finish(first)) == contents(finish(second)) == NEEDED
    assert hub.downloads() == [None]


def test_does_not_wait_forever_for_a_lock(hub, user):
    user.resolve(wanted="description")
    with (user.repo.parent / ".locks" / user.repo.name / f"{hub.tag(WEIGHTS)}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process holds" in user.error(1, HF_HUB_DOWNLOAD_TIMEOUT="0.05")


@pytest.mark.parametrize("source", ["variable", "file"])
def test_only_the_hub_sees_the_token(hub, user, source):
    (user.home / "token").write_bytes(b"\xef\xbb\xbfmade-up\r\n" if source == "file" else b"overridden")
    user.resolve(HF_HOME=str(user.home), HF_TOKEN="made-up" if source == "variable" else "")
    seen = {(request.host, request.authorization) for request in hub.requests}
    assert seen == {("hub", "Bearer made-up"), ("storage", None)}


@pytest.mark.parametrize(
    ("variable", "cache"),
    [("HF_HUB_CACHE", "there"), ("HF_HOME", "there/hub"), ("XDG_CACHE_HOME", "there/huggingface/hub")],
)
def test_variables_move_the_cache(user, variable, cache):
    assert user.resolve(**{variable: "~/there"}).parents[2] == user.home / cache


@pytest.mark.skipif(not shutil.which("openssl"), reason="making a certificate needs the openssl program")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE"])
def test_https_needs_a_trusted_certificate_and_stays_https(tmp_path, variable):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with contextlib.closing(MockHub(NEEDED, tls)) as hub:
        user = User(hub, tmp_path)
        assert "set SSL_CERT_FILE" in user.error(1)
        trust = {variable: str(tmp_path / "cert")}
        assert contents(user.resolve(wanted="description", **trust)) == DESCRIPTION
        assert "redirects to the unencrypted" in user.error(1, **trust)


def test_the_cache_serves_while_the_hub_is_down(hub, user):
    hub.refusal = (503, "")
    assert "the hub is out of reach" in user.error(1, HF_HUB_DOWNLOAD_TIMEOUT="0.1")
    hub.refusal = None
    snapshot = user.resolve()
    hub.refusal = (503, "")
    assert user.resolve() == snapshot


def test_a_broken_update_leaves_the_older_snapshot_in_use(hub, user):
    snapshot = user.resolve()
    hub.commit, hub.files[WEIGHTS], hub.faults[WEIGHTS] = "b" * 40, b"newer", ["corrupt"] * 2
    user.error(1)
    assert user.resolve(HF_HUB_OFFLINE="1") == snapshot


def test_revisions(hub, user):
    snapshot = user.resolve(f"{REPO}@refs/pr/1")
    assert (user.repo / "refs/refs/pr/1").read_text() == hub.commit
    assert user.resolve(f"{REPO}@{hub.commit}", HF_HUB_OFFLINE="1") == snapshot
    assert "has no revision 'v2'" in user.error(2, f"{REPO}@v2")


def test_explains_what_it_cannot_find(hub, user):
    (user.home / "models/qwen").mkdir(parents=True)
    (user.home / "model.gguf").touch()
    assert user.resolve("models/qwen") == Path("models/qwen")
    assert "GGUF is not supported" in user.error(2, "model.gguf")
    for path in ["./qwen", "/models/qwen", "~/qwen", "a/b/c", "my model", "", f"{REPO}@../../x"]:
        assert f"there is no folder '{path}'" in user.error(2, path)
    assert not hub.requests
    assert "'models/qwne' is neither a folder here nor a model at" in user.error(2, "models/qwne")
    assert not (user.home / ".cache").exists()
    hub.refusal = (401, "GatedRepo")
    assert "is gated" in user.error(2)


def test_refuses_other_formats_before_downloading(hub, user):
    del hub.files[WEIGHTS]
    assert "pytorch_model.bin" in user.error(2)
    hub.files = {"model-q4.gguf": b""}
    assert "GGUF is not supported" in user.error(2, wanted="description")
    assert not user.repo.exists()


@pytest.mark.parametrize("field", ["commit", "tag", "file", "shard"])
def test_refuses_names_that_leave_the_cache(hub, user, field):
    outside = "../../../../escaped"
    if field == "commit":
        hub.commit = outside
    elif field == "tag":
        hub.tags[WEIGHTS] = outside
    elif field == "file":
        hub.files[f"additional_chat_templates/{outside}.jinja"] = b"x"
    else:
        hub.files = DESCRIPTION | {"model.safetensors.index.json": json.dumps({"weight_map": {"a": outside}}).encode()}
    assert outside in user.error(2 if field == "shard" else 1)
    assert not list(user.home.rglob("escaped*"))
