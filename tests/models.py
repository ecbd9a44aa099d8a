"""Tiny transformers models, and what they give for each document run alone."""

import support
import torch
import transformers

VOCAB_SIZE = 400
SLIDING_WINDOW = 4

# Threads cost these models more than they give.
torch.set_num_threads(1)


def tiny(kind, attention="sdpa"):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        # Large weights make attention matter, so that a leak cannot hide in rounding.
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": support.EOS,
    }
    llama = sizes | {"intermediate_size": 48, "num_key_value_heads": 2}
    config = {
        "llama": lambda: transformers.LlamaConfig(**llama),
        "mistral": lambda: transformers.MistralConfig(**llama, sliding_window=SLIDING_WINDOW),
        "gpt2": lambda: transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    }[kind]()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def run_alone(model, documents):
    """Each document's logits, and the mean loss over all of their targets."""
    logits = [model(torch.tensor([ids])).logits[0] for ids in documents]
    targets = torch.tensor([id for ids in documents for id in ids[1:]])
    return logits, torch.nn.functional.cross_entropy(torch.cat([it[:-1] for it in logits]), targets)


def take_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients
