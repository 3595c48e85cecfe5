"""Ranks whose GPUs NCCL links. One GPU is enough: under several host ids, NCCL takes it for several, joined by TCP."""

import json
import os
import re
import signal

import program
import pytest
from cluster import wait_until, write_hostfile
from served import LONG, Answer, complete, complete_all, endless, loaded_worker, prompt
from serving import Server
from test_ranks_faults import NAMING_SECONDS, under_way
from test_ranks_generation import ASK, PROMPTS, assert_same, infer
from test_ranks_training import assert_same_run

pytestmark = [pytest.mark.usefixtures("processes"), pytest.mark.parametrize("device", ["cuda"], indirect=True)]


@pytest.fixture
def ranks_on(device, tmp_path, monkeypatch):
    """ranks_on("cuda", "cpu") is a hostfile."""
    if not (program.BUILD / "lib" / "libferrule_nccl.so").exists():
        pytest.skip("this build has no NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    apart = tmp_path / "apart"
    apart.write_text(f'#!/bin/sh\nNCCL_HOSTID=host$PMI_RANK exec "{program.BUILD}/bin/ferrule" "$@"\n')
    apart.chmod(0o755)

    def hostfile(*devices):
        names = ["cuda:0" if name == "cuda" else name for name in devices]
        return write_hostfile(tmp_path / "hosts", [f"localhost device={name} program={apart}" for name in names])

    return hostfile


def linked_result(count, *words, **flags):
    done = program.run(*words, json=True, **flags)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"links the GPUs of (\d+) ranks", done.stderr) == ([str(count)] if count else [])
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "devices"), [("qwen3", ["cuda", "cuda"]), ("glm_moe_dsa", ["cpu", "cuda", "cuda", "cuda"])]
)
def test_a_pipeline_gives_the_output_of_one_process(tiny, ranks_on, name, devices):
    answer = linked_result(devices.count("cuda"), "infer", model=tiny(name), hostfile=ranks_on(*devices), **ASK)
    assert_same(answer, infer(tiny(name)))


def test_without_a_link(tiny, ranks_on, monkeypatch):
    monkeypatch.setenv("FERRULE_NO_NCCL", "1")
    answer = linked_result(0, "infer", model=tiny("qwen3"), hostfile=ranks_on("cuda", "cuda"), **ASK)
    assert_same(answer, infer(tiny("qwen3")))


def test_a_server_batches_and_outlasts_a_lost_rank(tiny, ranks_on, tmp_path):
    flags = ["--model", tiny("llama", **LONG | {"num_hidden_layers": 4}), "--dtype", "float32", "--no-cache"]
    with Server(tmp_path, *flags, "--hostfile", ranks_on("cuda", "cuda")) as server:
        assert "links the GPUs of 2 ranks" in server.log()
        answers = complete_all(server, PROMPTS, 20)
        long_answer = Answer()
        with endless(server, prompt(20)) as stream:
            long_answer.read(stream, 5)
            os.kill(loaded_worker(server)["ranks"][1]["pid"], signal.SIGSTOP)
            wait_until(lambda: "since rank 1 on localhost " in server.log(), NAMING_SECONDS, server.log)
            loaded_worker(server, restarts=1)
            long_answer.read(stream, server.status()["totals"]["generated_tokens"] - 20 * len(PROMPTS) + 5)
    with Server(tmp_path / "alone", *flags, "--device", "cpu") as server:
        for answer, ids in zip(answers, PROMPTS, strict=True):
            answer.assert_same(complete(server, ids, 20))
        long_answer.assert_same(complete(server, prompt(20), len(long_answer.tokens)))


@pytest.fixture
def job(tiny, dataset):
    own = {"model": tiny("llama"), "dataset": dataset, "dtype": "float32", "batch_size": 7, "threads": 1}
    return own | {"lr_schedule": "constant", "learning_rate": 1e-3, "logging_steps": 1}


@pytest.mark.parametrize(("ranks", "kind"), [(2, "lora"), (3, "full")])
def test_resumed_training_gives_the_losses_of_one_process(job, ranks_on, tmp_path, ranks, kind):
    job |= {"fine_tune_type": kind, "eval_dataset": job["dataset"], "eval_steps": 3}
    program.result("train", **job, device="cpu", max_steps=9, output=tmp_path / "one")
    program.result("train", **job, device="cpu", max_steps=3, output=tmp_path / "several")
    hostfile = ranks_on(*["cuda"] * ranks)
    linked_result(ranks, "train", **job, max_steps=9, output=tmp_path / "several", hostfile=hostfile, resume=True)
    assert_same_run(tmp_path / "several", tmp_path / "one")


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP])
def test_training_names_a_lost_rank_and_saves(job, ranks_on, processes, tmp_path, sign):
    job |= {"max_steps": 10**6, "save_steps": 0, "output": tmp_path / "run", "hostfile": ranks_on("cuda", "cuda")}
    with under_way(program.command("train", **job, json=True)) as run:
        os.kill(processes.rank(1), sign)
        output, _ = run.communicate(timeout=NAMING_SECONDS)
    message = json.loads(output)["error"]["message"]
    assert message.startswith("rank 1 on localhost ")
    assert f"after step {len(program.metrics(tmp_path / 'run'))}, which is saved" in message
