"""Whole jobs with --device mlx agree with transformers and with the CPU. On Linux, MLX runs its CPU back end."""

import os
import subprocess

import program
import pytest
import reference
from family_checks import check_adapter_gradients, check_full_fine_tuning
from served import BLOCK, complete, complete_all, prompt
from stages import STAGES, job_for
from test_gpt_oss import EVERYTHING, write_both_forms
from test_models import assert_agrees, assert_as_close_as_transformers, generate
from test_stages import killed_after
from test_state_serving import assert_greedy, serve
from test_training import assert_gradients_as_close_as_peft, first_gradients, train
from tiny_models import ALL_SHAPES, write_jsonl

pytestmark = pytest.mark.skipif(not (program.BUILD / "lib" / "libferrule_mlx.so").exists(), reason="built without MLX")
long = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="./run test --long")

# The families that keep all their layers on MLX.
NATIVE = ("qwen3", "gemma4", "minimax_m2")


def cases(quick, others):
    return [*quick, *(pytest.param(name, marks=long) for name in others if name not in quick)]


def first_of_each_family():
    shapes = reversed(ALL_SHAPES.items())
    return sorted({family: name for name, (family, _) in shapes}.values())


@pytest.fixture
def notices(monkeypatch):
    """What the test's commands have written to stderr."""
    said, run = [], program.run

    def recording(*words, **flags):
        done = run(*words, **flags)
        said.append(done.stderr)
        return done

    monkeypatch.setattr(program, "run", recording)
    return said


def assert_fallbacks_are_as_documented(name, notices):
    family, shape = ALL_SHAPES[name]
    expected = "kv_lora_rank" in shape or family == "nemotron_h"
    assert not (expected and family.startswith(NATIVE))
    assert ("runs on the CPU" in "".join(notices)) == expected


@pytest.mark.parametrize("name", cases(first_of_each_family(), ALL_SHAPES))
def test_greedy_generation(tiny, notices, name):
    assert_agrees(generate(tiny(name), "mlx", max_tokens=6), reference.load(tiny(name)), 1e-4)
    assert_fallbacks_are_as_documented(name, notices)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen3_5_moe", "gemma4", "minimax_m2"], ALL_SHAPES))
def test_gradients_of_all_weights(tiny, dataset, tmp_path, notices, name):
    """The CPU's are compared with transformers' in each family's own tests."""
    ours, exact = (
        first_gradients(tiny(name), dataset, tmp_path / device, device, fine_tune_type="full")
        for device in ("mlx", "cpu")
    )
    assert ours.keys() == exact.keys()
    for key in (key for key in exact if exact[key].any()):
        assert reference.relative_error({key: ours[key]}, {key: exact[key]}) < 1e-4, key
    assert_fallbacks_are_as_documented(name, notices)


def test_gpt_oss_on_its_mxfp4_experts(dataset, tmp_path, notices):
    forms = write_both_forms(tmp_path)
    assert_agrees(generate(forms / "mxfp4", "mlx", max_tokens=6), reference.load(forms / "dense"), 1e-4)
    adapter = reference.make_adapter(forms / "dense", tmp_path / "start", **EVERYTHING)
    ours, exact = (
        first_gradients(forms / "mxfp4", dataset, tmp_path / device, device, lora=adapter) for device in ("mlx", "cpu")
    )
    assert reference.relative_error(ours, exact) < 1e-4
    assert "Slow path" not in "".join(notices)


@long
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_full_fine_tuning_as_transformers(tiny, dataset, tmp_path, name):
    check_full_fine_tuning(tiny(name), dataset, tmp_path / "out", "mlx")


@pytest.mark.parametrize("dtype", cases(["bfloat16"], ["float16"]))
@pytest.mark.parametrize("name", cases(["qwen3"], ["mistral", "qwen3_5"]))
def test_half_precision_is_as_close_as_transformers(tiny, dataset, tmp_path, name, dtype):
    assert_as_close_as_transformers(tiny(name), "mlx", dtype)
    assert_gradients_as_close_as_peft(tiny(name), dataset, tmp_path, "mlx", dtype, target_modules="all-linear")


@pytest.mark.parametrize("quantize", cases(["affine4", "nf4"], ["affine3", "mxfp4", "mxfp8", "nvfp4"]))
def test_qlora_on_experts_as_on_the_cpu(tiny, dataset, tmp_path, notices, quantize):
    flags = {"quantize": quantize, "max_steps": 2, "lora_dropout": 0.1}
    for device in ("mlx", "cpu"):
        train(tiny("qwen3_moe"), dataset, tmp_path / device, device, **flags)
    for key in ("loss", "grad_norm"):
        assert program.metrics(tmp_path / "mlx", key) == pytest.approx(program.metrics(tmp_path / "cpu", key), rel=1e-4)
    assert ("nf4 weights are decoded" in notices[0]) == (quantize == "nf4")
    assert "runs on the CPU" not in notices[0]


@pytest.mark.parametrize(
    "variable", cases(["FERRULE_MLX_KERNELS=ops"], ["FERRULE_MLX_BATCH_BYTES=300000", "FERRULE_MLX_FUSE=1"])
)
def test_other_ways_to_run(tiny, dataset, tmp_path, monkeypatch, variable):
    """Without our Metal kernels; cut into pieces, as large models are; and with formulas compiled, as on a Mac."""
    monkeypatch.setenv(*variable.split("="))
    folder = tiny("qwen3_5_moe")
    assert_agrees(generate(folder, "mlx", max_tokens=4), reference.load(folder), 1e-4)
    adapter = reference.make_adapter(folder, tmp_path / "start", target_modules=["q_proj", "in_proj_qkv"])
    check_adapter_gradients(folder, adapter, dataset, tmp_path / "out", "mlx")


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_resumes_after_a_kill_to_the_cpus_losses(tiny, tmp_path, stage):
    job = job_for(stage, tiny("qwen3_moe"), tmp_path, tiny("llama")) | {"max_steps": 5, "save_steps": 2}
    job |= {"dtype": "float32", "set": ["lambda_router_anchor=0.1", "lambda_balance=0.01"]}
    killed_after(3, program.command(stage, **job, device="mlx", output=tmp_path / "mlx"))
    assert (tmp_path / "mlx" / "checkpoints").exists()
    for device in ("mlx", "cpu"):
        assert program.result(stage, **job, device=device, output=tmp_path / device, resume=True)["steps"] == 5
    assert program.metrics(tmp_path / "mlx") == pytest.approx(program.metrics(tmp_path / "cpu"), abs=1e-3)


@pytest.mark.parametrize("name", cases(["qwen3_5"], ["qwen2", "mistral", "deepseek_v32"]))
def test_serving_batches_and_the_prefix_cache(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setenv("FERRULE_MLX_TRACE", str(tmp_path / "trace"))
    prompts = [prompt(length, seed) for seed, length in enumerate([190, 3, 60, 125])]
    network = reference.load(tiny(name))
    flags = ["--kv-cache-tokens", 8 * BLOCK, "--hot-cache-max-size", "1MiB"]
    with serve(tmp_path, tiny(name), *flags, device="mlx") as server:
        answers = complete_all(server, prompts, 10)
    assert len((tmp_path / "trace").read_text().splitlines()) > 10, "the worker did not run on MLX"
    for answer, ids in zip(answers, prompts, strict=True):
        assert_greedy(answer, network, ids)
    with serve(tmp_path, tiny(name), *flags, device="mlx") as server:
        complete(server, prompts[0], 10).assert_same(answers[0])
        assert server.status()["totals"]["disk_hits"] > 0


def test_an_8_bit_cache_as_on_the_cpu(tiny, notices):
    ours, cpus = (generate(tiny("qwen3"), device, kv_bits=8, max_tokens=6) for device in ("mlx", "cpu"))
    # A value halfway between two codes may get either.
    assert ours["logprobs"] == pytest.approx(cpus["logprobs"], abs=2e-3)
    assert "8-bit KV cache" in notices[0]


@long
@pytest.mark.parametrize("quantize", [None, "affine8"])
def test_the_real_model_gives_the_cpus_text(real_model, quantize):
    flags = {"prompt": "The longest rivers of Europe are", "max_tokens": 12, "quantize": quantize}
    ours, cpus = (generate(real_model, device, **flags) for device in ("mlx", "cpu"))
    print(ours["text"])
    assert ours["text"] == cpus["text"]
    assert ours["logprobs"] == pytest.approx(cpus["logprobs"], abs=1e-3)


@long
def test_the_real_model_gives_the_cpus_losses(real_model, tmp_path):
    rows = [{"text": f"The {river} flows into the sea."} for river in ("Rhine", "Danube", "Volga")]
    dataset = write_jsonl(tmp_path / "rivers.jsonl", rows)
    for device in ("mlx", "cpu"):
        train(real_model, dataset, tmp_path / device, device, max_steps=3, batch_size=1, learning_rate=1e-4)
    print(losses := [program.metrics(tmp_path / device) for device in ("mlx", "cpu")])
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@long
@pytest.mark.parametrize(
    "variable", ["FERRULE_MLX_KERNELS=ops", "FERRULE_MLX_BATCH_BYTES=2000000", "FERRULE_MLX_FUSE=1"]
)
def test_the_quick_kernel_tests_in_other_ways(monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    monkeypatch.delenv("FERRULE_LONG")
    tests = [program.BUILD / "bin" / "backend_tests", "--gtest_brief=1", "--gtest_filter=*/mlx_*"]
    assert subprocess.run(tests).returncode == 0
