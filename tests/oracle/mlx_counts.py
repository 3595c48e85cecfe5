"""What a decoding step costs on the MLX device and in mlx-lm. `python mlx_counts.py MODEL` prints both, with times."""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# PyTorch, which mlx-lm imports, needs a newer C++ library than the one that MLX would load first.
import torch  # noqa: F401

# isort: split
import mlx.core as mx
import program
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

STEPS = 8


def medians(steps):
    return {key: statistics.median(step[key] for step in steps) for key in steps[0]}


def ours(model, prompt, fuse, **flags):
    """The device writes a line of counts whenever the host waits for it, so a step that waits once has one."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.jsonl"
        job = {"model": model, "device": "mlx", "prompt": prompt, "max_tokens": STEPS + 1, "temperature": 0}
        done = subprocess.run(
            program.command("infer", **job, ignore_eos=True, json=True, **flags),
            env=os.environ | {"FERRULE_MLX_TRACE": str(trace), "FERRULE_MLX_FUSE": str(int(fuse))},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        steps = [json.loads(line) for line in trace.read_text().splitlines()][-STEPS:]
    assert len({step["calls"] for step in steps}) == 1, "these lines are no whole steps"
    return medians(steps), json.loads(done.stdout)["prompt_ids"]


def mlx_lms(model, prompt_ids, fuse):
    """Its model and a greedy choice, without the rest of its generation loop."""
    (mx.enable_compile if fuse else mx.disable_compile)()
    network, _ = load_model(Path(model))
    cache = make_prompt_cache(network)
    token = mx.argmax(network(mx.array([prompt_ids]), cache=cache)[:, -1], axis=-1)
    mx.eval(token)
    steps = []
    for _ in range(STEPS):
        started = time.thread_time()
        token = mx.argmax(network(token[None], cache=cache)[:, -1], axis=-1)
        building = time.thread_time() - started
        mx.export_to_dot(graph := io.StringIO(), token)
        started = time.thread_time()
        mx.eval(token)
        seconds = building + time.thread_time() - started
        steps.append({"ops": graph.getvalue().count("shape=rectangle"), "host_seconds": seconds})
    mx.enable_compile()
    return medians(steps)


if __name__ == "__main__":
    counts, ids = ours(sys.argv[1], "The three longest rivers of Europe are", fuse=True, dtype="bfloat16")
    print("Ferrule:", counts)
    print("mlx-lm: ", mlx_lms(sys.argv[1], ids, fuse=True))
