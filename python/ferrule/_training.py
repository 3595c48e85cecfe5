import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _native
from ._placement import DeviceMap, MaxMemory, device_name, dtype_name, memory_limits
from .errors import InputError

Source = str | os.PathLike[str]
Dataset = Source | Iterable[Source] | Iterable[Mapping[str, Any]]
RewardFunction = Callable[..., Sequence[float | None]]

REPEATED_FLAGS = ("set", "reward", "dataset", "eval_dataset")


def flags_of(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={item if isinstance(item, str) else json.dumps(item)}" for key, item in value.items()]
        if isinstance(value, list | tuple) and name in REPEATED_FLAGS:
            yield from (f"{flag}={item}" for item in value)
        elif isinstance(value, list | tuple):
            yield f"{flag}={','.join(map(str, value))}"
        elif value == "":
            yield from (flag, "")
        elif value is not None:
            yield f"{flag}={str(value).lower() if isinstance(value, bool) else value}"


def split_source(dataset: Dataset | None) -> tuple[list[str], list[str]]:
    """Its paths, or else its records."""
    if dataset is None or isinstance(dataset, str | os.PathLike):
        return [] if dataset is None else [os.fspath(dataset)], []
    if isinstance(dataset, Mapping):
        raise InputError(f"a data set is a list of records, not a mapping of {', '.join(map(str, dataset))}")
    paths, records = [], []
    for number, record in enumerate(dataset, 1):
        if isinstance(record, str | os.PathLike):
            paths.append(os.fspath(record))
            continue
        try:
            records.append(json.dumps(record, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"record {number} of the data set is not plain JSON: {error}") from None
    if paths and records:
        raise InputError("a data set is a list of records or a list of paths, not both")
    if not paths and not records:
        raise InputError("the data set has no records")
    return paths, records


def total_rewards(functions: Sequence[RewardFunction], samples: list[_native.Completion]) -> list[float]:
    """Calls each function as TRL does, where None means that it does not apply to a sample."""
    records = [json.loads(sample.record) for sample in samples]
    arguments = {key: [record.get(key) for record in records] for key in {key for own in records for key in own}}
    arguments.pop("prompt", None)
    arguments["prompts"] = [own.get("prompt", sample.prompt) for own, sample in zip(records, samples, strict=True)]
    arguments["completions"] = [
        [{"role": "assistant", "content": sample.text}] if isinstance(prompt, list) else sample.text
        for prompt, sample in zip(arguments["prompts"], samples, strict=True)
    ]
    arguments["completion_ids"] = [sample.token_ids for sample in samples]
    totals = [0.0] * len(samples)
    for function in functions:
        rewards = list(function(**arguments))
        if len(rewards) != len(samples):
            name = getattr(function, "__name__", "a reward function")
            raise InputError(f"{name} gave {len(rewards)} rewards for {len(samples)} samples")
        totals = [total + float(reward or 0) for total, reward in zip(totals, rewards, strict=True)]
    return totals


def train(
    model: str | os.PathLike[str] | None,
    dataset: Dataset,
    *,
    output: str | os.PathLike[str],
    stage: Literal["train", "pretrain", "dpo", "orpo", "distill", "grpo"] = "train",
    eval_dataset: Dataset | None = None,
    reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
    on_step: Callable[[_native.Progress], object] | None = None,
    dtype: object = "auto",
    device_map: DeviceMap = "auto",
    max_memory: MaxMemory = None,
    **settings: object,
) -> _native.TrainResult:
    """Runs a stage of training on a list of records, or on one or more paths or hub ids.

    `settings` are the command's flags, as in max_steps=20, lora_r=8 or resume=True. Ctrl-C, or an exception from
    `on_step` or a reward function, first saves a checkpoint.
    """
    paths, records = split_source(dataset)
    eval_paths, eval_records = split_source(eval_dataset)
    device = device_name(device_map)
    named = {
        "model": model,
        "dataset": paths,
        "eval_dataset": eval_paths,
        "output": output,
        "dtype": dtype_name(dtype),
        "device": device,
        "device_map": "auto" if device == "auto" and "device" not in settings else None,
        "max_memory": memory_limits(max_memory) or None,
    }
    functions = [reward_funcs] if callable(reward_funcs) else reward_funcs
    rewards = (lambda samples: total_rewards(functions, samples)) if functions else None
    return _native.train(stage, list(flags_of(named | settings)), records, eval_records, on_step, rewards)
