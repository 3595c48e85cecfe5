"""Runs the ferrule program as a user would."""

import json
import os
import subprocess
from pathlib import Path

BUILD = Path(os.environ.get("FERRULE_BUILD", Path(__file__).resolve().parents[2] / "build"))


def command(*words, **flags):
    """command("train", max_steps=3, resume=True) gives ferrule train --max-steps 3 --resume."""
    line = [str(BUILD / "bin" / "ferrule"), *map(str, words)]
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            line.append(flag)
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
