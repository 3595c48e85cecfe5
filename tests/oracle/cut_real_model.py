"""Cuts a real model to its first layers and tokens, so that real numerics can travel to a machine without a network.

usage: python cut_real_model.py MODEL_FOLDER OUTPUT_FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

LAYERS, TOKENS = 3, 4096

source, output = map(Path, sys.argv[1:])
output.mkdir(parents=True, exist_ok=True)
tensors = load_file(source / "model.safetensors")
kept = {name: t for name, t in tensors.items() if ".layers." not in name or int(name.split(".")[2]) < LAYERS}
kept["model.embed_tokens.weight"] = kept["model.embed_tokens.weight"][:TOKENS].clone()
save_file(kept, output / "model.safetensors", {"format": "pt"})

config = json.loads((source / "config.json").read_text())
(output / "config.json").write_text(json.dumps({**config, "num_hidden_layers": LAYERS, "vocab_size": TOKENS}))
tokenizer = json.loads((source / "tokenizer.json").read_text())
bpe = tokenizer["model"]
bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < TOKENS}
pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
bpe["merges"] = [pair for pair in pairs if all(token in bpe["vocab"] for token in (*pair, "".join(pair)))]
(output / "tokenizer.json").write_text(json.dumps(tokenizer))
for name in ("tokenizer_config.json", "generation_config.json"):
    shutil.copyfile(source / name, output / name)
