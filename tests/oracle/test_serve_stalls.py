"""No request waits for another's bulk, for the log, or behind idle connections."""

import contextlib
import fcntl
import os
import resource
import select
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import LONG, body, complete, prompt
from serving import Server

BULK = {
    "choices": ("/v1/completions", body(prompt(5), 5000, n=128, temperature=1)),
    "choices with a grammar": (
        "/v1/completions",
        {"prompt": prompt(5), "max_tokens": 5000, "n": 128, "guided_regex": "a{5000}"},
    ),
    "embeddings": ("/v1/embeddings", {"input": [prompt(200, seed) for seed in range(2048)]}),
}


@pytest.mark.parametrize("bulk", BULK)
def test_a_small_request_is_done_before_a_large_one_has_begun_its_last_part(tiny, tmp_path, bulk):
    with Server(tmp_path, "--model", tiny("llama", **LONG), "--device", "cpu", "--no-cache") as server:
        [worker] = server.worker_pids()
        # Suspended, so that both requests are there whatever the machine's speed, the small one last.
        os.kill(worker, signal.SIGSTOP)
        with ThreadPoolExecutor() as threads:
            try:
                threads.submit(server.post, *BULK[bulk])
                server.wait_for(lambda status: status["queue"]["held"] == 1)
                small = threads.submit(complete, server, prompt(8, seed=9999), 8)
                server.wait_for(lambda status: status["queue"]["held"] == 2)
                os.kill(worker, signal.SIGCONT)
                assert len(small.result().tokens) == 8
                assert server.status()["queue"]["waiting"] > 0
            finally:
                os.kill(worker, signal.SIGCONT)
                server.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can shrink a pipe")
def test_a_log_that_nobody_reads_blocks_nothing(tiny, tmp_path):
    def read_loads(count):
        said = b""
        while (said.count(b"is loaded"), said.count(b"stay as they are")) != (count, count):
            assert select.select([log], [], [], 60)[0], said
            said += log.read(4096)

    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    # The worker logs too, that some matrices are too narrow to quantize.
    flags = ["--model", tiny("llama", **LONG, intermediate_size=64), "--device", "cpu", "--quantize", "affine4"]
    with os.fdopen(reader, "rb", buffering=0) as log, Server(tmp_path, *flags, stderr=writer) as server:
        read_loads(1)
        os.write(writer, b"\n" * 4096)
        name = server.status()["default_model"]
        for _ in range(2):
            assert server.post(f"/v1/models/{name}/unload").status == 200
            assert len(complete(server, prompt(5)).tokens) == 16
        read_loads(2)
        os.write(writer, b"\n" * 4096)
        assert server.stop() == 130
    os.close(writer)


@pytest.mark.parametrize(
    ("kind", "most", "flag"), [(resource.RLIMIT_NOFILE, 64, "-n"), (resource.RLIMIT_AS, 1 << 30, "-v")]
)
def test_connections_fit_the_limits_of_the_process(tiny, tmp_path, kind, most, flag):
    if kind == resource.RLIMIT_AS and sys.platform != "linux":
        pytest.skip("only Linux enforces it")
    flags = ["--model-dir", tiny("llama"), "--device", "cpu"]
    with Server(tmp_path, *flags, limits={kind: most}) as server, contextlib.ExitStack() as idle:
        assert f"raise ulimit {flag}" in server.log()
        for _ in range(150):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.get("/health").status == 200
        assert len(complete(server, prompt(5)).tokens) == 16  # for which a worker must start
        with ThreadPoolExecutor(80) as threads:
            replies = threads.map(lambda _: server.post("/v1/completions", body(prompt(5), 4)), range(80))
            assert {reply.status for reply in replies} in ({200}, {200, 503})


def test_the_start_says_where_conversations_are_cached(tiny, tmp_path):
    with Server(tmp_path, "--model-dir", tiny("llama")) as server:
        assert f"cached on disk in {tmp_path / 'base/cache'}" in server.log()
    with Server(tmp_path, "--model-dir", tiny("llama"), "--paged-ssd-cache-max-size", 0) as server:
        assert "cached on disk" not in server.log()
