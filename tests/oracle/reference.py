"""What transformers and PEFT compute."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, get_scheduler

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(folder, dtype=torch.float32, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def make_adapter(folder, output, **settings):
    """With a random B too, so that it changes the output and both matrices get gradients."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": PROJECTIONS, **settings})
    model = get_peft_model(load(folder), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.02)
    model.save_pretrained(output)
    return output


@torch.no_grad()
def log_probs(model, prompt_ids, token_ids):
    """Of all tokens, at each place of the answer."""
    logits = model(torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.float().log_softmax(-1)


def picked(all_log_probs, token_ids):
    return all_log_probs[torch.arange(len(token_ids)), token_ids]


def examples(folder, rows):
    """The prompt's ids and the answer's, through the stop token."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    pairs = []
    for row in rows:
        question = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        pairs.append((prompt, [*tokenizer.encode(row["output"], add_special_tokens=False), tokenizer.eos_token_id]))
    return pairs


def mean_loss(model, batch):
    width = max(len(prompt + answer) for prompt, answer in batch)
    ids = [prompt + answer + [0] * (width - len(prompt + answer)) for prompt, answer in batch]
    labels = [[-100] * len(prompt) + answer + [-100] * (width - len(prompt + answer)) for prompt, answer in batch]
    return model(input_ids=torch.tensor(ids), labels=torch.tensor(labels), use_cache=False).loss


def train(model, pairs, steps, batch_size, learning_rate, warmup=0, weight_decay=0.01, max_grad_norm=1.0):
    """Each step's loss and gradient norm, as transformers' Trainer would have them."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = {p for name, p in model.named_parameters() if p.ndim > 1 and not name.endswith("bias")}
    groups = [
        {"params": [p for p in trained if p in decayed], "weight_decay": weight_decay},
        {"params": [p for p in trained if p not in decayed], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate)
    schedule = get_scheduler("cosine", optimizer, warmup, steps)
    batches = [pairs[i : i + batch_size] for i in range(0, len(pairs), batch_size)]
    losses, norms = [], []
    for step in range(steps):
        loss = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, max_grad_norm).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def gradients(model, batch):
    """Keyed as the tensors of a saved model or adapter are."""
    mean_loss(model, batch).backward()
    return {name.replace(".default", ""): p.grad.float() for name, p in model.named_parameters() if p.requires_grad}


def relative_error(ours, theirs):
    assert ours.keys() == theirs.keys()
    difference = sum((ours[name].double() - theirs[name].double()).square().sum() for name in theirs)
    return (difference / sum(tensor.double().square().sum() for tensor in theirs.values())).sqrt().item()
