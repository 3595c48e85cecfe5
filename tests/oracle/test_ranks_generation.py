"""A model that is split over ranks answers as one process does, within each rank's memory."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import large_models
import program
import pytest
import reference
from cluster import MPIEXEC, write_hostfile
from mock_hub import REPO, MockHub
from safetensors.torch import load_file, save_file
from served import BLOCK, complete, complete_all, loaded_worker, memory, prompt
from serving import Server
from tiny_models import make_tokenizer

pytestmark = pytest.mark.usefixtures("processes")

MIB = 1 << 20
# Several chunks long, and far past what GLM's indexer chooses.
TEXT = " ".join(f"What is {number} plus {number * 7}?" for number in range(40))
ASK = {"prompt": TEXT, "dtype": "float32", "max_tokens": 12, "ignore_eos": True, "temperature": 0, "threads": 1}
PROMPTS = [prompt(length, seed) for seed, length in enumerate([200, 3, 64, 430, 17, 90])]
SEEDED = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 7}


@pytest.fixture(params=["qwen3", "glm_moe_dsa"])
def model(request, tiny):
    return tiny(request.param, shard_size="200KB", **({"num_hidden_layers": 6} if request.param == "qwen3" else {}))


@pytest.fixture
def dense(tiny):
    return tiny("llama", shard_size="20KB", num_hidden_layers=6)


def infer(model, **flags):
    return program.result("infer", model=model, **({"device": "cpu"} | ASK | flags))


def assert_same(answer, expected):
    assert answer["token_ids"] == expected["token_ids"]
    assert answer["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def shards_of(model, first, last):
    """The files that a rank with these layers needs, if the model has a head of its own."""
    index = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    final = json.loads((model / "config.json").read_text())["num_hidden_layers"] - 1

    def layer(name):
        return int(name.split(".")[2]) if ".layers." in name else 0 if "embed" in name else final

    return {shard for name, shard in index.items() if first <= layer(name) <= last}


def part_of(model, folder, first, last):
    shutil.copytree(model, folder)
    for shard in {file.name for file in model.glob("*.safetensors")} - shards_of(model, first, last):
        (folder / shard).unlink()
    return folder


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_ranks_give_the_output_of_one_process(model, device, ranks):
    # On a machine with one GPU, auto gives it to the first rank.
    assert_same(infer(model, ranks=ranks, device="auto" if device == "cuda" else "cpu"), infer(model))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2", {"kv_bits": 8, "temperature": 0.9, "seed": 3, "repetition_penalty": 1.2}),
        ("qwen3_moe", {"dtype": "bfloat16", "prompt": "What is 2 plus 3?"}),
        ("qwen3", {"quantize": "affine4", "random_weights": True}),
    ],
)
def test_other_models_and_settings_over_tcp(tiny, monkeypatch, name, flags):
    monkeypatch.setenv("MPIR_CVAR_NOLOCAL", "1")
    assert_same(infer(tiny(name), ranks=2, **flags), infer(tiny(name), **flags))


def test_an_adapter_and_a_chat_on_standard_input(dense, tmp_path):
    adapter = reference.make_adapter(dense, tmp_path / "adapter", lora_alpha=100)
    chat = {"lora": adapter, "prompt": None, "stdin": "What is 2 plus 3?\nAnd 4: plus : 5?\n"}
    turns = zip(infer(dense, ranks=3, **chat)["turns"], infer(dense, **chat)["turns"], strict=True)
    for answer, expected in turns:
        assert_same(answer, expected)


def test_under_a_launcher_of_the_users(model):
    line = program.command("infer", model=model, device="cpu", json=True, **ASK)
    done = subprocess.run([MPIEXEC, "-n", "3", *line], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "rank 2 on" in done.stderr
    assert_same(json.loads(done.stdout), infer(model))

    done = subprocess.run(
        [MPIEXEC, "-n", "2", *line, "--model", "/absent"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 2
    assert "/absent" in json.loads(done.stdout)["error"]["message"]
    serve = program.command("serve", model=model, port=0)
    done = subprocess.run([MPIEXEC, "-n", "2", *serve], capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert done.stderr.count("serve starts its ranks itself") == 1


def crawl(pid, stop):
    """Lets the process run for a twentieth of the time."""
    while not stop.is_set():
        for sign, seconds in [(signal.SIGSTOP, 0.19), (signal.SIGCONT, 0.01)]:
            try:
                os.kill(pid, sign)
            except ProcessLookupError:
                return
            time.sleep(seconds)


@pytest.mark.parametrize("ranks", [2, 3, 5] if os.environ.get("FERRULE_LONG") else [3])
def test_across_hosts_with_their_own_folders_a_delayed_link_and_a_very_slow_rank(
    model, network, processes, tmp_path, ranks
):
    hosts = network(ranks, delays={1: 0.02}).hosts
    lines = [f"{host} model={shutil.copytree(model, tmp_path / host)}" for host in hosts]
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        slowed = pool.submit(lambda: crawl(processes.rank(ranks - 1), done) if processes.rank(0) else None)
        try:
            answer = infer(model, hostfile=write_hostfile(tmp_path / "hosts", lines))
        finally:
            done.set()
        slowed.result()
    assert_same(answer, infer(model))


def test_the_split_follows_the_files_that_each_rank_has(dense, tmp_path):
    def hostfile(*spans):
        folders = [part_of(dense, tmp_path / f"{len(spans)}-{first}", first, last) for first, last in spans]
        return write_hostfile(tmp_path / "hosts", [f"localhost model={folder}" for folder in folders])

    uneven = hostfile((0, 0), (1, 4), (5, 5))
    plan = program.result("plan", "infer", model=dense, hostfile=uneven, **ASK)
    assert [rank["first_layer"] for rank in plan["ranks"]] == [0, 1, 5]
    assert_same(infer(dense, hostfile=uneven), infer(dense))

    swapped = hostfile((3, 5), (0, 2))
    assert (
        "rank 0 on localhost lacks model-" in program.refusal("infer", model=dense, hostfile=swapped, **ASK)["message"]
    )


def test_a_rank_downloads_only_its_own_files(dense, tmp_path, monkeypatch):
    hub = MockHub({file.name: file.read_bytes() for file in dense.iterdir()})
    try:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        line = program.command("infer", model=REPO, device="cpu", json=True, **ASK)
        sections = [["-n", "1", "-env", "HF_HUB_CACHE", tmp_path / str(rank), *line, ":"] for rank in range(2)]
        done = subprocess.run([MPIEXEC, *sum(sections, [])[:-1]], capture_output=True, text=True, timeout=300)
    finally:
        hub.close()
    assert done.returncode == 0, done.stderr
    assert_same(json.loads(done.stdout), infer(dense))
    for rank, span in enumerate([(0, 2), (3, 5)]):
        assert {file.name for file in (tmp_path / str(rank)).rglob("*.safetensors")} == shards_of(dense, *span)


def serve(folder, model, *flags):
    return Server(folder, "--model", model, "--device", "cpu", "--dtype", "float32", *flags)


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_batches_and_preemption(model, tmp_path, sampling):
    with serve(tmp_path / "alone", model, "--no-cache") as server:
        expected = [complete(server, ids, 100, **sampling) for ids in PROMPTS]
    for flags, preempts in [([], False), (["--kv-cache-tokens", 10 * BLOCK], True)]:
        with serve(tmp_path / str(preempts), model, "--ranks", 3, *flags) as server:
            for answer, wanted in zip(complete_all(server, PROMPTS, 100, **sampling), expected, strict=True):
                answer.assert_same(wanted)
            assert (server.status()["totals"]["preemptions"] > 0) == preempts


def test_every_tier_of_the_prefix_cache(model, tmp_path):
    def assert_comes_from(tier):
        before = server.status()["totals"][tier]
        answer = complete(server, PROMPTS[0])
        answer.assert_same(expected)
        assert answer.cached == server.status()["totals"][tier] - before == 3 * BLOCK

    flags = ["--ranks", 3, "--kv-cache-tokens", 6 * BLOCK, "--hot-cache-max-size", "32MiB"]
    with serve(tmp_path, model, *flags) as server:
        expected = complete(server, PROMPTS[0])
        assert_comes_from("device_hits")
        forked = complete(server, PROMPTS[0][:100] + PROMPTS[4])
        assert forked.cached == 100
        complete(server, prompt(6 * BLOCK - 20, seed=99))
        assert_comes_from("memory_hits")
    with serve(tmp_path, model, *flags) as server:
        assert_comes_from("disk_hits")
    with serve(tmp_path / "alone", model, "--no-cache") as server:
        forked.assert_same(complete(server, PROMPTS[0][:100] + PROMPTS[4]))


def test_adapters_embeddings_and_grammars(dense, tmp_path):
    wide = reference.make_adapter(dense, tmp_path / "wide", r=16, lora_alpha=200)
    late = reference.make_adapter(dense, tmp_path / "late", r=3, lora_alpha=90, layers_to_transform=[5])
    broken = shutil.copytree(wide, tmp_path / "broken") / "adapter_model.safetensors"
    tensors = load_file(broken)
    tensors["base_model.model.model.layers.4.mlp.up_proj.lora_B.weight"][0, 0] = float("nan")
    save_file(tensors, broken, {"format": "pt"})
    flags = ["--lora", wide, "--lora", late, "--lora", broken.parent, "--max-adapters", 1]
    chat = {"messages": [{"role": "user", "content": "Sum?"}], "temperature": 0, "max_tokens": 30}
    chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["one", "two"]}}}

    def use(server):
        assert server.post("/v1/completions", {"model": "broken", "prompt": "What"}).status == 400
        with ThreadPoolExecutor() as pool:
            answers = list(
                pool.map(lambda name: complete(server, PROMPTS[5], model=name), ["wide", "late", dense.name])
            )
        vector = server.post("/v1/embeddings", {"input": TEXT}).json["data"][0]["embedding"]
        return answers, vector, server.post("/v1/chat/completions", chat).json["choices"][0]["message"]["content"]

    with serve(tmp_path / "one", dense, *flags) as one, serve(tmp_path / "three", dense, *flags, "--ranks", 3) as three:
        (expected, *rest), (answers, vector, text) = use(one), use(three)
    assert len({tuple(answer.logprobs) for answer in expected}) == 3
    for answer, wanted in zip(answers, expected, strict=True):
        answer.assert_same(wanted)
    assert [pytest.approx(vector, abs=1e-4), text] == rest


def test_unequal_ranks_serve_what_fits_on_none_at_the_full_context(dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "large", ignore=shutil.ignore_patterns("model*"))
    shape = {"hidden_size": 512, "intermediate_size": 8192, "head_dim": 64, "num_hidden_layers": 60}
    config = json.loads((dense / "config.json").read_text()) | shape | {"max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    budgets = [share * 230 * MIB for share in (4, 4, 4, 4, 1)]
    hostfile = write_hostfile(tmp_path / "hosts", [f"localhost max-memory={budget}" for budget in budgets])
    alone = program.result("plan", "serve", model=folder, dtype="float32", max_memory=budgets[0], offload="off")
    assert not alone["fits"]

    with serve(tmp_path, folder, "--random-weights", "--hostfile", hostfile, "--max-concurrent-requests", 2) as server:
        worker = loaded_worker(server)
        assert worker["context"] == 512
        assert len(complete(server, prompt(508), 4).tokens) == 4
        peaks = [memory(rank["pid"], "VmHWM") for rank in worker["ranks"]]
        for rank, peak, budget in zip(worker["ranks"], peaks, budgets, strict=True):
            assert peak <= min(budget, 1.1 * rank["bytes"] + 64 * MIB)
            assert rank["budget_bytes"] <= budget
        assert peaks[0] + memory(server.pid, "VmHWM") <= budgets[0]
    counts = [rank["last_layer"] + 1 - rank["first_layer"] for rank in worker["ranks"]]
    assert sum(counts) == 60
    assert 4 * counts[4] < min(counts[:4])


def test_idle_ranks_do_not_spin(dense, tmp_path):
    def seconds_used(pid):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    with serve(tmp_path, dense, "--ranks", 3) as server:
        complete(server, PROMPTS[0])
        pids = [rank["pid"] for rank in loaded_worker(server)["ranks"]]
        before = list(map(seconds_used, pids))
        time.sleep(7)  # also longer than a rank may be silent
        assert max(seconds_used(pid) - used for pid, used in zip(pids, before, strict=True)) < 0.7
        assert loaded_worker(server)["restarts"] == 0


def test_glm_is_planned_for_machines_that_are_only_described(tmp_path):
    folder = large_models.write_config(tmp_path, large_models.GLM_5_2)
    make_tokenizer().save_pretrained(folder)
    ask = {"model": folder, "random_weights": True, "quantize": "affine4", "device": "cpu", "prompt": "Hello"}
    plan = program.result("plan", "infer", **ask, max_tokens=32000, nodes="128GB,128GB,128GB,128GB,32GB")
    assert plan["fits"]
    assert [rank["first_layer"] for rank in plan["ranks"]] == [0] + [
        rank["last_layer"] + 1 for rank in plan["ranks"][:-1]
    ]
    assert plan["ranks"][-1]["last_layer"] == 77
    for rank, size in zip(plan["ranks"], [128e9] * 4 + [32e9], strict=True):
        assert rank["peak_bytes"]["cpu"] <= size
        assert rank["parts"]["cpu"]["KV cache"] > 0

    serving = {key: value for key, value in ask.items() if key != "prompt"}
    served = program.result("plan", "serve", **serving, nodes="128GB,128GB,128GB,128GB,32GB", base_path=tmp_path)
    assert served["fits"]
    assert served["max_context"] > 32000

    short = program.result("plan", "infer", **ask, max_tokens=32000, nodes="128GB,128GB,48GB,32GB")
    assert not short["fits"]
    assert short["missing_bytes"] == pytest.approx(
        sum(rank["peak_bytes"]["cpu"] for rank in plan["ranks"]) - 336e9, rel=0.1
    )
