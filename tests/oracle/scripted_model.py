"""A real checkpoint whose answer is known: its layers add nothing, and its head maps each token to the next."""

import torch
from tiny_models import BASE, TEMPLATE, make_tokenizer
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM


def make_scripted_model(folder, pieces, endless=False, tokenizer=None, template=None, **changes):
    """It answers any chat with the pieces, one token each; an endless one then starts over.

    A prompt that ends in one of the pieces is answered with those after it.
    """
    tokenizer = tokenizer or make_tokenizer()
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.chat_template = template or "{% if enable_thinking is false %}<think></think>{% endif %}" + TEMPLATE
    ids = tokenizer.convert_tokens_to_ids(pieces)
    successors = {
        token: [following]
        for token, following in zip([None, *ids], [*ids, ids[0] if endless else tokenizer.eos_token_id], strict=True)
    }
    return make_chain_model(folder, tokenizer, successors, **changes)


def make_chain_model(folder, tokenizer, successors, **changes):
    """After a token, or any other for None, it writes the first of that one's successors that no logit_bias bans."""
    config = AutoConfig.for_model("llama", **BASE | {"eos_token_id": tokenizer.eos_token_id} | changes)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        # Axis 0 stands for every token outside the script, and each further one for a token in it.
        embedding = model.get_input_embeddings().weight
        embedding[:, 0] = 1
        for axis, token in enumerate([None, *(token for token in successors if token is not None)]):
            if token is not None:
                embedding[token] = torch.eye(config.hidden_size)[axis]
            for rank, following in enumerate(successors[token]):
                model.lm_head.weight[following, axis] = 10 / (1 + rank)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
