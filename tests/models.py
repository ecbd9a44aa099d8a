"""Tiny transformers models, and what they give for each document run alone."""

import itertools

import support
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

VOCAB_SIZE = 400
SLIDING_WINDOW = 4

# Threads cost these models more than they give.
torch.set_num_threads(1)


_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    # Large weights make attention matter, so that a leak cannot hide in rounding.
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": support.EOS,
    "pad_token_id": None,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_SLIDING = _LLAMA | {"sliding_window": SLIDING_WINDOW}
_ALTERNATING = _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# What each of transformers' model types needs to be tiny, and to have no dropout.
_KINDS = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _SLIDING,
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _ALTERNATING,
    "mixtral": _LLAMA | _EXPERTS,
    "gpt_oss": _ALTERNATING | _EXPERTS,
    "llama4_text": _LLAMA
    | _EXPERTS
    | {"intermediate_size_mlp": 48, "attention_chunk_size": 4, "no_rope_layers": [1, 0]},
    "deepseek_v3": {
        **{"intermediate_size": 48, "moe_intermediate_size": 16, "first_k_dense_replace": 1},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        **{"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
    | {"dropout": 0.0, "init_std": 0.2},
    "bloom": {},
    "mpt": {},
    "falcon": {"alibi": True},
    "mamba": {"state_size": 4},
    "jamba": _LLAMA
    | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4}
    | {"use_mamba_kernels": False},
    "qwen3_next": _LLAMA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"shared_expert_intermediate_size": 16, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"layer_types": ["linear_attention", "full_attention"]},
}


def tiny(kind, attention=None, **changes):
    """By default with the attention that transformers chooses."""
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _KINDS[kind] | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def encoder():
    """A ModernBERT with the small weights that transformers gives a new one."""
    sizes = _SIZES | {"initializer_range": 0.02, "intermediate_size": 48, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.ModernBertConfig(**sizes, cls_token_id=1, sep_token_id=2)
    return transformers.ModernBertForMaskedLM(config)


def run_alone(model, documents):
    """Each document's logits, and the mean loss over all of their targets."""
    logits = [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in documents]
    targets = torch.tensor([id for ids in documents for id in ids[1:]])
    return logits, torch.nn.functional.cross_entropy(torch.cat([it[:-1] for it in logits]), targets)


def take_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


def attend_alone(q, k, v, boundaries, keys_before):
    """Over flattened rows of shape [tokens, heads, size]. -1 keys before means all of them."""
    outputs = []
    for start, end in itertools.pairwise(boundaries.tolist()):
        mask = torch.ones(end - start, end - start, dtype=torch.bool).tril()
        mask = mask if keys_before < 0 else mask.triu(-keys_before)
        pieces = (it[start:end].transpose(0, 1) for it in (q, k, v))
        outputs.append(scaled_dot_product_attention(*pieces, mask).transpose(0, 1))
    return torch.cat(outputs)


class Recurrent(torch.nn.Module):
    """Carries a sum along its row, which starts again only where `seq_idx` changes."""

    def __init__(self, heeds_seq_idx):
        super().__init__()
        self.table, self.heeds_seq_idx = torch.nn.Embedding(VOCAB_SIZE, 8), heeds_seq_idx

    def forward(self, input_ids, seq_idx=None, **_):
        sees = torch.ones(input_ids.shape[1], input_ids.shape[1]).tril()
        if self.heeds_seq_idx and seq_idx is not None:
            sees = sees * (seq_idx == seq_idx.T)
        return sees @ self.table(input_ids)
