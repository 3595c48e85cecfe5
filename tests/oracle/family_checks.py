"""What every family must show, as checks on a tiny checkpoint. Each family's test file calls them."""

import json
import shutil

import program
import pytest
import reference
import torch
from conversions import logits_of, weights_of
from test_training import first_gradients, train
from tiny_models import records

SHORT_JOB = {"prompt": "What is 12 plus 30 plus 7? " * 2, "max_tokens": 6}


def loss_of(folder, dataset, device="cpu", **flags):
    return program.result("eval", model=folder, dataset=dataset, device=device, dtype="float32", **flags)["loss"]


def reference_loss(model, folder):
    """transformers gives each record a row of its own, so this shows that packed ones never see each other."""
    return pytest.approx(reference.mean_loss(model, reference.examples(folder, records(30))).item(), abs=1e-4)


def check_gradients_of_all_weights(folder, dataset, output, device, **flags):
    """Each tensor alone, but for the routed experts, whose names differ. Full fine-tuning compares those."""
    ours = first_gradients(folder, dataset, output, device, fine_tune_type="full", **flags)
    model = reference.load(folder)
    theirs = reference.gradients(model, reference.examples(folder, records(4)))
    buffers = dict(model.named_buffers())
    assert not any(ours[name].any() for name in ours if name in buffers)
    shared = [name for name in theirs if ".experts." not in name]
    routed = (".experts.", ".switch_mlp.")
    assert sorted(shared) == sorted(name for name in ours if name not in buffers and not any(r in name for r in routed))
    for name in shared:
        assert reference.relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name


def check_full_fine_tuning(folder, dataset, output, device):
    """It takes transformers' steps, transformers loads the result, and it resumes."""
    flags = {"fine_tune_type": "full", "max_steps": 3, "weight_decay": 0.5, "save_steps": 2}
    train(folder, dataset, output, device, **flags)
    model = reference.load(folder)
    pairs = reference.examples(folder, records(30))
    losses, norms = reference.train(model, pairs, steps=3, batch_size=4, learning_rate=1e-3, weight_decay=0.5)
    assert program.metrics(output) == pytest.approx(losses, abs=1e-4)
    assert program.metrics(output, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert reference.relative_error(reference.load(output).state_dict(), model.state_dict()) < 1e-4

    unbroken = weights_of(output)
    shutil.rmtree(output / "checkpoints" / "step_3")
    (output / "model.safetensors").unlink()
    train(folder, dataset, output, device, resume=True, **flags)
    assert reference.relative_error(weights_of(output), unbroken) <= (0 if device == "cpu" else 1e-5)


def check_peft_loads_our_adapter(folder, dataset, output, device, **flags):
    train(folder, dataset, output, device, max_steps=4, learning_rate=1e-2, **flags)
    tuned = loss_of(folder, dataset, device, lora=output)
    assert tuned == reference_loss(reference.load(folder, adapter=output), folder)
    assert tuned < program.metrics(output)[0] - 0.5


def check_adapter_gradients(folder, adapter, dataset, output, device, **flags):
    ours = first_gradients(folder, dataset, output, device, lora=adapter, **flags)
    theirs = reference.gradients(reference.load(folder, adapter=adapter), reference.examples(folder, records(4)))
    assert reference.relative_error(ours, theirs) < 1e-4


def check_fusing(folder, adapter, output):
    """Returns what the command printed."""
    done = program.run("fuse", model=folder, lora=adapter, output=output, max_shard_size="200KB")
    expected = logits_of(reference.load(folder, adapter=adapter))
    torch.testing.assert_close(logits_of(reference.load(output)), expected, rtol=0, atol=1e-4)
    return done.stderr


def as_published(folder, converted):
    """Adds the keys that published configs have and mlx-lm needs. They are from our conversion, in `converted`."""
    program.result("convert", model=folder, output=converted, format="mlx")
    config, spelled = (json.loads((own / "config.json").read_text()) for own in (folder, converted))
    (folder / "config.json").write_text(json.dumps(config | spelled))
    return folder
