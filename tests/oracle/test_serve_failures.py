"""A server stays up, in its budget, whatever its clients ask and its workers do; and it leaves nothing behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import program
import pytest
from cluster import wait_until
from served import LONG, Answer, body, complete, endless, is_running, kill_worker, loaded_worker, memory, prompt
from serving import Server


def planned(model, device, **flags):
    return program.result("plan", "serve", model=model, device=device, threads=1, **flags)


def last_events(stream):
    *_, last, done = stream
    assert done.data == "[DONE]"
    return last.json


def test_a_conversation_outgrows_the_memory_while_another_streams(tiny, tmp_path, device):
    model = tiny("qwen3", max_position_embeddings=131072)
    budget = planned(model, device, kv_cache_tokens=1536, max_concurrent_requests=4)["peak_bytes"]
    budget = next(iter(budget.values()))
    flags = ["--device", device, "--max-memory", budget, "--max-concurrent-requests", 4]
    overflowed = threading.Event()

    def keep_streaming():
        for last in iter(overflowed.is_set, None):
            with server.stream("/v1/completions", body(prompt(20), 200, stream=True)) as stream:
                assert last_events(stream)["choices"][0]["finish_reason"] == "length"
            assert server.get("/health").status == 200
            if last:
                return

    with Server(tmp_path, "--model", model, *flags) as server, ThreadPoolExecutor() as threads:
        worker = loaded_worker(server)
        context = worker["context"]
        assert 1024 <= context < 65536
        other = threads.submit(keep_streaming)
        messages = []
        try:
            while True:
                messages.append({"role": "user", "content": "7" * (context // 3)})
                reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 4})
                if reply.status != 200:
                    break
                messages.append(reply.json["choices"][0]["message"])
        finally:
            overflowed.set()
        other.result()

        assert (reply.status, reply.json["error"]["code"], len(messages)) == (400, "context_length_exceeded", 5)
        fits, asked = map(int, re.findall(r"\d+", reply.json["error"]["message"]))
        assert fits == context <= asked
        assert len(complete(server, prompt(fits - 1), 5).tokens) == 1
        assert server.worker_pids() == [worker["pid"]]
        pool = server.status()["memory"][worker["device"]]
        assert pool["used_bytes"] <= pool["budget_bytes"] == budget
        if device == "cpu":
            assert memory(server.pid, "VmHWM") + memory(worker["pid"], "VmHWM") <= budget


def test_32k_tokens_stay_in_the_plan_and_are_no_stall(tiny, tmp_path, device):
    model = tiny("llama", **LONG)
    peaks = [
        planned(model, device, max_context=length, kv_cache_tokens=length)["peak_bytes"] for length in (8256, 32832)
    ]
    short, long = (next(iter(peak.values())) for peak in peaks)
    assert long - short < 64 << 20  # one head's scores for all pairs would take 4 GiB
    with Server(tmp_path, "--model", model, "--device", device, "--max-context", 32832, "--stall-timeout", 1) as server:
        assert len(complete(server, prompt(32768), 4).tokens) == 4
        [worker] = server.status()["workers"]
        assert (worker["restarts"], worker["prefilled_tokens"]) == (0, 32768)
        if device == "cpu":
            assert memory(worker["pid"], "VmHWM") <= worker["bytes"]


def test_only_the_request_that_a_worker_dies_of_alone_gets_an_error(tiny, tmp_path, device):
    with (
        Server(tmp_path, "--model", tiny("llama", **LONG), "--device", device) as server,
        endless(server, prompt(9)) as poison,
        endless(server, prompt(9, seed=1)) as innocent,
    ):
        for death, running in enumerate([2, 2, 1]):
            loaded_worker(server, restarts=death)
            server.wait_for(lambda status, running=running: status["queue"]["running"] == running)
            kill_worker(server, restarts=death)
        assert "died 3 times" in last_events(poison)["error"]["message"]
        loaded_worker(server, restarts=3)
        server.wait_for(lambda status: status["workers"][0]["generated_tokens"] > 10)
        Answer().read(innocent, 10)
        status = server.status()
        assert (status["totals"]["failed"], status["queue"]["running"]) == (1, 1)


def test_a_suspended_server_does_not_blame_its_worker(tiny, tmp_path):
    flags = ["--model", tiny("llama", **LONG), "--device", "cpu", "--stall-timeout", 1]
    with Server(tmp_path, *flags) as server, endless(server, prompt(9)) as stream:
        Answer().read(stream, 1)
        [worker] = server.worker_pids()
        for pid in (server.pid, worker):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(1.5)
        for pid in (server.pid, worker):
            os.kill(pid, signal.SIGCONT)
        complete(server, prompt(9))
        assert server.worker_pids() == [worker]


def test_a_full_queue_is_503_while_a_worker_is_suspended(tiny, tmp_path):
    flags = ["--model", tiny("llama", **LONG), "--device", "cpu", "--max-queued-requests", 3]
    with Server(tmp_path, *flags) as server, contextlib.ExitStack() as open_streams:
        [worker] = server.worker_pids()
        os.kill(worker, signal.SIGSTOP)
        open_streams.callback(os.kill, worker, signal.SIGKILL)
        for _ in range(3):  # far more than a socket holds
            assert open_streams.enter_context(endless(server, [5] * 130_000)).status == 200
        reply = server.post("/v1/completions", body(prompt(3)))
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert server.get("/health").status == 200
        open_streams.close()
        server.wait_for(lambda status: status["queue"]["held"] == 0)
        assert len(complete(server, prompt(3)).tokens) == 16


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_requests_with_an_error_and_leaves_no_process(tiny, tmp_path, device, sign):
    with (
        Server(tmp_path, "--model", tiny("llama", **LONG), "--device", device) as server,
        endless(server, prompt(9)) as stream,
    ):
        Answer().read(stream, 1)
        [worker] = server.worker_pids()
        assert os.getsid(worker) != os.getsid(server.pid)
        server.process.send_signal(sign)
        assert "shutting down" in last_events(stream)["error"]["message"]
        assert server.process.wait(60) == 130
        assert server.process.stdout.read() == ""
        assert not is_running(worker)


@pytest.mark.skipif(not Path("/proc").exists(), reason="a suspended worker ends with its server only on Linux")
@pytest.mark.parametrize("worker_sign", [signal.SIGCONT, signal.SIGSTOP])
def test_a_worker_has_no_socket_of_the_servers_and_ends_with_it(tiny, tmp_path, worker_sign):
    with Server(tmp_path, "--model", tiny("llama", **LONG), "--device", "cpu") as server, endless(server, prompt(9)):
        kill_worker(server)
        worker = loaded_worker(server, restarts=1)["pid"]
        sockets = [file.name for file in Path(f"/proc/{worker}/fd").iterdir() if file.is_socket()]
        assert sockets == ["0"]
        os.kill(worker, worker_sign)
        server.stop(signal.SIGKILL)
        wait_until(lambda: not is_running(worker))


def test_what_cannot_be_served_is_refused_at_the_start(tiny, tmp_path):
    def refusal(status=2, **flags):
        flags = {"model": tiny("llama"), "device": "cpu", "port": 0, "base_path": tmp_path, **flags}
        return program.refusal("serve", status=status, **flags)

    error = refusal(3, max_memory="40MiB")
    assert error["needed_bytes"] > error["available_bytes"] == 40 << 20
    assert not planned(tiny("llama"), "cpu", max_memory="40MiB")["fits"]
    broken = shutil.copytree(tiny("llama"), tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 5000)
    assert "model.safetensors" in refusal(model=broken)["message"]
    assert "--api-key" in refusal(host="0.0.0.0")["message"]
    assert "--mcp-config" in refusal(mcp_config="tools.json")["message"]
    assert "no finished adapter" in refusal(lora=f"tuned={tmp_path}")["message"]
    with Server(tmp_path, "--model-dir", tmp_path, "--headless", "--initial-cache-blocks", 9) as server:
        assert str(server.port) in refusal(port=server.port)["message"]
        assert "--headless has no effect" in server.log()
    (tmp_path / "model_settings.json").write_text(json.dumps({"version": 2}))
    assert "version" in refusal()["message"]
    assert program.run("worker").returncode == 2


def test_two_servers_share_a_base_path(tiny, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(tiny("qwen3"), tmp_path / "models" / name)
    flags = ["--model-dir", tmp_path / "models", "--device", "cpu", "--base-path", tmp_path / "base"]

    def put(server, model, **changes):
        return server.request("PUT", f"/admin/api/models/{model}/settings", changes).status

    with Server(tmp_path / "one", *flags) as one, Server(tmp_path / "two", *flags) as two:
        with ThreadPoolExecutor(2) as pool:
            runs = pool.map(
                lambda server, model: {put(server, model, top_k=k + 1) for k in range(50)}, (one, two), "ab"
            )
            assert list(runs) == [{200}, {200}]
        assert [put(one, "a", temperature=0.25), put(two, "a", top_p=0.5)] == [200, 200]
    stored = json.loads((tmp_path / "base/model_settings.json").read_text())["models"]
    assert stored == {"a": {"top_k": 50, "temperature": 0.25, "top_p": 0.5}, "b": {"top_k": 50}}


def test_metrics_are_utf8_whatever_a_folder_is_called(tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path / "models" / os.fsdecode(b"caf\xe9"))
    with Server(tmp_path, "--model-dir", tmp_path / "models", "--device", "cpu") as server:
        assert 'ferrule_model_loaded{model="caf\ufffd"} 0' in server.get("/metrics").body.decode()
