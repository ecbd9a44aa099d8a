"""Texts of many scripts and kinds of white space, on which tokenizers are compared."""

import json
import random

import saving
import support

PIECES = [
    *[
        "The",
        "loader",
        "doesn't",
        "I'LL",
        "naïve",
        "Straße",
        "ǅ",
        "e\u0301",
        "ﬁne",
        "１２",
        "3.14159",
    ],
    *["数据加载器", "データ", "한국어", "данные", "δεδομένα", "بيانات", "डेटा", "ข้อมูล"],
    *["🙂", "👩‍👩‍👧", "🇳🇴", "—", "…", "$#@!", "<div>", "a_b(c)", "x" * 150, "1234567890"],
    *[
        " ",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        "\u2028",
        "\x85",
        "\x00",
        "\x7f",
    ],
]


def texts():
    rng = random.Random(0)
    mixed = ["".join(rng.choices(PIECES, k=rng.randint(1, 60))) for _ in range(400)]
    sources = sorted(support.ROOT.glob("src/order/*.rs"))
    # Each must fit a row of 8192 tokens, however the source grows.
    return mixed + [file.read_text()[:6000] for file in sources] + [" leading", "trailing \n"]


def check(folder, tokenizer, documents, *flags, **sections):
    """Holds a job's ids to the `tokenizer`'s. `sections` replace those of its file."""
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str()) | sections))
    data = support.write_jsonl(folder / "data.jsonl", documents)
    options = [f"--tokenizer={folder}", "--eos=none", f"--out={folder / 'out'}"]
    support.cli("prepare", data, *options, *flags)
    encoded = tokenizer.encode_batch_fast(documents, add_special_tokens=False)
    expected = [it.ids for it in encoded if it.ids]
    assert saving.read_megatron(folder / "out" / "part-00000") == expected
