"""Conversations in the words of the `numbers` tokenizer, and a template for them."""

import json
import random

import models

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}3 {{ m.content }} 4 {% else %}"
    "{% generation %}{{ m.content }} <eos> {% endgeneration %}{% endif %}{% endfor %}"
)


def write_chats(path, count):
    rng = random.Random(0)

    def message(role):
        words = rng.sample(range(5, models.VOCAB_SIZE), rng.randint(1, 5))
        return {"role": role, "content": " ".join(map(str, words))}

    records = [{"messages": [message("user"), message("assistant")]} for _ in range(count)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_pairs(path, count):
    """Returns the records too."""
    rng = random.Random(0)

    def turns(role, longest):
        words = rng.sample(range(5, models.VOCAB_SIZE), rng.randint(1, longest))
        return [{"role": role, "content": " ".join(map(str, words))}]

    records = [
        {"prompt": turns("user", 6), "margin": rng.random()}
        | {key: turns("assistant", 8) for key in ("chosen", "rejected")}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records
