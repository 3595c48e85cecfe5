"""Reading, editing and running model folders."""

import json

import torch
from safetensors.torch import load_file

IDS = [(7 * i * i + 3) % 400 for i in range(80)]


def weights_of(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0]
