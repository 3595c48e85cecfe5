"""A rank is killed, suspended or cut off at any stage. FERRULE_LONG=1 runs every case, and CI a spread of them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import program
import pytest
from cluster import MPIEXEC, wait_until, write_hostfile
from served import LONG, Answer, complete, endless, loaded_worker, prompt
from serving import Server

NAMING_SECONDS = 10
FAULTS = [(kind, rank) for kind in ("kill", "suspend", "cut") for rank in range(4)]
USUAL = {
    "start": [("suspend", 2)],
    "load": [("kill", 3)],
    "prefill": [("kill", 0)],
    "decode": [("kill", 2), ("suspend", 0), ("cut", 3)],
    "train": [("kill", 0), ("suspend", 3), ("cut", 2)],
}


def cases(*phases):
    return [
        (phase, *fault) for phase in phases for fault in (FAULTS if os.environ.get("FERRULE_LONG") else USUAL[phase])
    ]


@pytest.fixture
def model(tiny):
    return tiny("llama", **LONG | {"num_hidden_layers": 4})


def strike(machines, kind, rank, pid):
    if kind == "cut":
        machines.connect(rank, up=False)
    else:
        os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)


@contextlib.contextmanager
def health_is_watched(server):
    def watch():
        while watching:
            started = time.monotonic()
            assert server.get("/health").status == 200
            assert time.monotonic() - started < NAMING_SECONDS / 2
            time.sleep(0.1)

    watching = True
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            watching = False
        watcher.result()


def serve(folder, model, *flags):
    return Server(folder, "--model", model, "--device", "cpu", "--dtype", "float32", "--no-cache", *flags)


def slow_to_load(model, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((model / "config.json").read_text()) | {"hidden_size": 1024, "intermediate_size": 16384}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("phase", "kind", "rank"), cases("start", "load", "prefill", "decode"))
def test_the_server_names_the_rank_and_goes_on_with_its_requests(
    model, network, processes, tmp_path, phase, kind, rank
):
    machines = network(4)
    flags = ["--max-context", 16384]
    if phase == "load":
        model, flags = slow_to_load(model, tmp_path / "large"), [*flags, "--random-weights"]
    ids = prompt(15000 if phase == "prefill" else 20)
    length = 3000 if phase == "decode" else 4

    def ask(server):
        return complete(server, ids, length, temperature=0.9, seed=7)

    def has_begun(status):
        if phase == "load":
            return [worker["state"] for worker in status["workers"]] == ["loading"]
        return status["totals"]["prefilled_tokens" if phase == "prefill" else "generated_tokens"] > 0

    with (
        serve(tmp_path, model, *flags, "--hosts", ",".join(machines.hosts)) as server,
        health_is_watched(server),
        ThreadPoolExecutor() as pool,
    ):
        if phase in ("start", "load"):
            assert server.post(f"/v1/models/{model.name}/unload").status == 200
            wait_until(lambda: len(processes.all()) == 1, explain=processes.all)
        answer = pool.submit(ask, server)
        if phase == "start":
            pid = processes.rank(rank)
        else:
            pid = server.wait_for(has_begun)["workers"][0]["ranks"][rank]["pid"]
        strike(machines, kind, rank, pid)
        assert not answer.done()
        wait_until(lambda: f"since rank {rank} on {machines.hosts[rank]} " in server.log(), NAMING_SECONDS, server.log)
        answer.result(timeout=120)
        hosts = [each["host"] for each in loaded_worker(server, restarts=1)["ranks"]]
        # Rank 0's machine is the server's, so if that is cut off it is the one that remains.
        cut_off = [] if kind != "cut" else [machines.hosts[rank]] if rank > 0 else machines.hosts[1:]
        assert hosts == [host for host in machines.hosts if host not in cut_off]
    with serve(tmp_path / "alone", model, *flags) as server:
        answer.result().assert_same(ask(server))


def test_a_request_outlasts_many_lost_ranks(model, processes, tmp_path):
    with serve(tmp_path, model, "--ranks", 3) as server, endless(server, prompt(20)) as stream:
        answer = Answer()
        for restarts in range(4):
            rank = loaded_worker(server, restarts)["ranks"][restarts % 3]
            answer.read(stream, server.status()["totals"]["generated_tokens"] + 5)
            # The last time it is the launcher's own child, whose end the launcher alone sees.
            os.kill(rank["pid"] if restarts < 3 else processes.rank(0, "ferrule-keeper"), signal.SIGKILL)
        loaded_worker(server, restarts=4)
        answer.read(stream, server.status()["totals"]["generated_tokens"] + 5)
        assert server.log().count("was killed") == 4
    with serve(tmp_path / "alone", model) as server:
        answer.assert_same(complete(server, prompt(20), len(answer.tokens)))


def test_the_remaining_machines_refuse_what_no_longer_fits(model, network, tmp_path):
    machines = network(2)
    hostfile = write_hostfile(tmp_path / "hosts", [f"{host} max-memory=750MiB" for host in machines.hosts])
    large = slow_to_load(model, tmp_path / "large")
    with serve(tmp_path, large, "--random-weights", "--hostfile", hostfile, "--max-context", 256) as server:
        machines.connect(1, up=False)
        reply = server.post("/v1/completions", {"prompt": "What"})
        assert reply.status >= 500
        assert "short on its 1 rank" in reply.json["error"]["message"]
        machines.connect(1, up=True)
        wait_until(lambda: server.post("/v1/completions", {"prompt": "What"}).status == 200, explain=server.log)


@pytest.fixture
def training(model, dataset, tmp_path):
    job = {"model": model, "dataset": dataset, "device": "cpu", "dtype": "float32", "threads": 1, "batch_size": 8}
    return job | {"lr_schedule": "constant", "logging_steps": 1, "save_steps": 5, "output": tmp_path / "run"}


@contextlib.contextmanager
def under_way(line):
    """A run that has saved a checkpoint."""
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(text for text in process.stderr if text.startswith("step 7/"))
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("phase", "kind", "rank"), cases("train"))
def test_training_names_the_rank_and_resumes(training, network, processes, tmp_path, phase, kind, rank):
    machines = network(4)
    with under_way(
        program.command("train", **training, max_steps=10**6, json=True, hosts=",".join(machines.hosts))
    ) as run:
        strike(machines, kind, rank, processes.rank(rank))
        output, _ = run.communicate(timeout=NAMING_SECONDS)
    assert run.returncode == 1
    message = json.loads(output)["error"]["message"]
    assert message.startswith(f"rank {rank} on {machines.hosts[rank]} ")
    saved = max(int(path.name.removeprefix("step_")) for path in (tmp_path / "run" / "checkpoints").glob("step_*"))
    if kind == "cut" or (kind == "suspend" and rank > 0):
        assert f"after step {saved}, which is saved" in message
        assert saved == len(program.metrics(tmp_path / "run"))

    processes.assert_all_end()
    machines.connect(rank, up=True)
    program.result("train", **training, max_steps=saved + 3, resume=True, ranks=2)
    program.result("train", **training | {"output": tmp_path / "unbroken"}, max_steps=saved + 3)
    assert program.metrics(tmp_path / "run") == pytest.approx(program.metrics(tmp_path / "unbroken"), rel=1e-4)


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP])
def test_under_a_launcher_of_the_users(training, processes, sign):
    with under_way([MPIEXEC, "-n", "3", *program.command("train", **training, max_steps=10**6)]) as run:
        os.kill(processes.rank(2), sign)
        _, errors = run.communicate(timeout=NAMING_SECONDS)
    assert run.returncode != 0
    assert "ferrule: rank 2 on " in errors


@pytest.mark.parametrize("command", ["train", "serve"])
def test_ranks_end_with_the_command_that_started_them(training, network, processes, tmp_path, command):
    hosts = ",".join(network(3).hosts)
    if command == "train":
        with under_way(program.command("train", **training, max_steps=10**6, hosts=hosts)):
            pass
    else:
        with serve(tmp_path, training["model"], "--hosts", hosts) as server:
            server.stop(signal.SIGKILL)
    processes.assert_all_end()
