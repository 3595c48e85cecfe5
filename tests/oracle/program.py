"""Runs the ferrule program as a user would."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("FERRULE_BUILD", Path(__file__).resolve().parents[2] / "build"))


def command(*words, **flags):
    """command("train", max_steps=3, resume=True) gives ferrule train --max-steps 3 --resume."""
    line = [str(BUILD / "bin" / "ferrule"), *map(str, words)]
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            line.append(flag)
        elif isinstance(value, list):
            line += [word for item in value for word in (flag, str(item))]
        elif value is not None and value is not False:
            line += [flag, str(value)]
    return line


def run(*words, stdin="", preexec_fn=None, **flags):
    return subprocess.run(
        command(*words, **flags), input=stdin, capture_output=True, text=True, timeout=900, preexec_fn=preexec_fn
    )


def result(*words, **flags):
    done = run(*words, json=True, **flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*words, status=2, **flags):
    """The error of a command that must fail with that exit status."""
    done = run(*words, json=True, **flags)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)["error"]


def metrics(output, key="loss"):
    lines = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines if key in line]


def peak_seen_from_outside(line, device, stdout=None):
    """On an NVIDIA GPU, `stdout` gets the command's output."""
    if device != "cuda" and sys.platform == "darwin":
        report = subprocess.run(["/usr/bin/time", "-l", *line], capture_output=True, text=True, check=True).stderr
        return int(re.search(r"(\d+) +peak memory footprint", report)[1])
    if device != "cuda":
        # Through a small parent, since a child's peak starts at that of the process that forked it.
        report = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
        report += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss * 1024)"
        return int(subprocess.check_output([sys.executable, "-c", report, *line]))
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    peak = before = nvml.nvmlDeviceGetMemoryInfo(gpu).used
    with subprocess.Popen(line, stdout=stdout) as process:
        while process.poll() is None:
            peak = max(peak, nvml.nvmlDeviceGetMemoryInfo(gpu).used)
            time.sleep(0.002)
    assert process.returncode == 0
    return peak - before
