"""Every shape of BPE tokenizer gives the ids of Python's `tokenizers`, however its text is cut.

The vocabularies are trained with nothing cut, so they have merges across every kind of boundary,
and a word that is cut in the wrong place gets other ids.
"""

import json
import random
import re
import unicodedata

import chats
import pytest
import support
from awkward_texts import PIECES, check, texts
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Punctuation, Sequence, Split

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}", r"\p{Ll}\p{Lm}\p{Lo}"
MARKS = r" ?[^\s\p{L}\p{N}]+"
LLAMA_3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{MARKS}[\r\n]*|{SPACES}"
O200K = (
    rf"{LEAD}[{UPPER}\p{{M}}]*[{LOWER}\p{{M}}]+{CONTRACTIONS}?"
    rf"|{LEAD}[{UPPER}\p{{M}}]+[{LOWER}\p{{M}}]*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{MARKS}[\r\n/]*|{SPACES}"
)
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/", "")
QWEN_3_5 = (
    rf"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
]
BYTES, GPT_2 = ByteLevel(add_prefix_space=False, use_regex=False), ByteLevel(add_prefix_space=False)


def split_by(*patterns):
    return Sequence([*(Split(Regex(pattern), "isolated") for pattern in patterns), BYTES])


BYTE_LEVEL = {
    "gpt-2": GPT_2,
    "llama-3": split_by(LLAMA_3),
    "qwen": split_by(LLAMA_3.replace("{1,3}", "")),
    "o200k": split_by(O200K),
    "tekken": split_by(O200K.replace(f"{CONTRACTIONS}?", "").replace("{1,3}", "")),
    "deepseek": split_by(*DEEPSEEK),
    "starcoder": Sequence([Digits(individual_digits=True), GPT_2]),
    "uncut": BYTES,
    "prefix-space": ByteLevel(add_prefix_space=True),
    "falcon": Sequence(
        [Punctuation("contiguous"), GPT_2, Digits(), Split(Regex("[0-9]{3}"), "isolated")]
    ),
    "own-pattern": split_by(r" ?\p{L}{1,5}|\s+"),
    "qwen-3.5": split_by(QWEN_3_5),
    "kimi": split_by(KIMI),
    "phi-4": Sequence([Split(Regex(LLAMA_3), "removed", invert=True), BYTES]),
    "two-digits": split_by(LLAMA_3.replace("{1,3}", "{1,2}")),
    "all-digits": split_by(LLAMA_3.replace("{1,3}", "+")),
    "repeated-count": split_by(LLAMA_3.replace("{1,3}", "{1,3}+")),
    "inner-prefix-space": Sequence([Digits(), ByteLevel(add_prefix_space=True)]),
    "uncut-prefix-space": Sequence([Digits(), ByteLevel(add_prefix_space=True, use_regex=False)]),
}
MARK_SPACES = normalizers.Replace(" ", "▁")
SENTENCEPIECE = {
    "llama-2": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "mistral": (None, Metaspace(prepend_scheme="first", split=False)),
    "gemma": (MARK_SPACES, Split(" ", "merged_with_previous")),
    "by-word": (normalizers.NFKC(), Metaspace()),
}
ADDED = ["<s>", AddedToken("<tag_12>", lstrip=True), AddedToken("loader", normalized=True)]


def trained(pre_tokenizer, normalizer=None, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.train_from_iterator(texts(), trainers.BpeTrainer(vocab_size=1500, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def samples():
    rng, pieces = random.Random(1), [*PIECES, "<s>", "<tag_12>", "▁", "\x04", "\U00050000"]
    pieces += ["\u180e", "\u2e80", "〇"]
    return texts() + ["".join(rng.choices(pieces, k=rng.randint(1, 300))) for _ in range(100)]


@pytest.fixture(scope="module")
def byte_vocabulary():
    return trained(BYTES, initial_alphabet=ByteLevel.alphabet())


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("shape", BYTE_LEVEL)
def test_byte_level(tmp_path, byte_vocabulary, shape, ignore_merges):
    vocab, merges = byte_vocabulary
    # With these gone, some tokens are reached only by a word that is one.
    merges = [merge for at, merge in enumerate(merges) if at % 9]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    tokenizer.add_tokens(ADDED)
    check(tmp_path, tokenizer, samples())


def any_text(rng):
    """Runs of awkward pieces, of combining marks, and of characters from all over Unicode."""
    planes = [0x80, 0x800, 0xD800, 0x20000, 0x110000]
    codes = [rng.randrange(rng.choice(planes)) for _ in range(20)]
    chars = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    pieces = [*PIECES, *chars, *"\u0301\u0334\u05ae\u1100\u1161\u212b", "'", "'s", "'LL", "'ve"]
    runs = rng.choices(pieces, k=rng.randint(1, 200))
    return "".join(piece * rng.choices([1, 2, 4, 70], [90, 6, 3, 1])[0] for piece in runs)


@pytest.mark.parametrize("shape", ["gpt-2", "starcoder", "llama-3", "qwen"])
def test_our_own_stages_on_any_text(tmp_path, byte_vocabulary, shape):
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary, ignore_merges=shape == "llama-3"))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    rng = random.Random(2)
    check(tmp_path, tokenizer, [any_text(rng) for _ in range(500)])


def test_normal_form_c_on_any_text_of_old_characters(tmp_path, byte_vocabulary):
    """Python's `tokenizers` normalizes by Unicode 9, and does not know later marks."""
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), BYTE_LEVEL["qwen"]
    rng, category = random.Random(3), unicodedata.ucd_3_2_0.category
    documents = ["".join(it for it in any_text(rng) if category(it) != "Cn") for _ in range(500)]
    check(tmp_path, tokenizer, documents)


@pytest.mark.parametrize("shape", ["gpt-2", "qwen", "prefix-space"])
def test_a_completion_starts_at_the_same_token_if_changes_of_length_cancel_out(tmp_path, shape):
    """Normal form C shortens the first piece and lengthens the second, and the tag eats spaces."""
    pieces = ["e\u0301", "\u0344", "a <tag_12>", "é", "word", " two words"]
    alphabet = {char: id for id, char in enumerate(ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    tokenizer.normalizer = normalizers.NFC() if shape == "qwen" else None
    tokenizer.add_tokens(ADDED)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rng = random.Random(4)
    sides = [["".join(rng.choices(pieces, k=2)) + "." for _ in "ab"] for _ in range(300)]
    records = [{"prompt": prompt, "completion": f"Q{rest}"} for prompt, rest in sides]
    data = chats.write(tmp_path / "data.jsonl", records)
    found, _ = chats.read(data, tokenizer=tmp_path / "tokenizer.json", eos="none", seq_len=64)
    for record, (ids, mask) in zip(records, found, strict=True):
        assert ids == tokenizer.encode("".join(record.values())).ids
        assert mask.index(True) == ids.index(alphabet["Q"]), record


def test_bytes_that_the_vocabulary_lacks_are_left_out_before_merging(tmp_path):
    tokenizer = Tokenizer(models.BPE(*trained(BYTES)))
    tokenizer.pre_tokenizer = GPT_2
    check(tmp_path, tokenizer, [*samples(), "$#\x04@!"])


def test_a_sequence_in_a_sequence_and_a_key_that_the_library_does_not_know(
    tmp_path, byte_vocabulary
):
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary))
    tokenizer.pre_tokenizer = BYTE_LEVEL["starcoder"]
    steps = json.loads(tokenizer.to_str())["pre_tokenizer"]
    nested = {"type": "Sequence", "pretokenizers": [steps]}
    check(tmp_path, tokenizer, samples(), pre_tokenizer=nested, comment="made by a script")


@pytest.mark.parametrize("shape", ["gpt-2", "falcon"])
def test_an_unknown_token_that_no_text_needs_may_be_missing(tmp_path, byte_vocabulary, shape):
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    check(tmp_path, tokenizer, samples())


def test_words_that_end_in_a_suffix(tmp_path):
    suffix = {"end_of_word_suffix": "</w>"}
    vocab, merges = trained(GPT_2, initial_alphabet=ByteLevel.alphabet(), **suffix)
    tokenizer = Tokenizer(models.BPE(vocab, merges, **suffix))
    tokenizer.pre_tokenizer = GPT_2
    check(tmp_path, tokenizer, samples())


@pytest.mark.parametrize(
    "unknown", [{"byte_fallback": True}, {"unk_token": "<unk>", "fuse_unk": True}, {}]
)
@pytest.mark.parametrize("shape", SENTENCEPIECE)
def test_sentencepiece(tmp_path, shape, unknown):
    vocab, merges = trained(None, MARK_SPACES, limit_alphabet=90)
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab |= {token: len(vocab) + at for at, token in enumerate(extra)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, **unknown))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE[shape]
    tokenizer.add_tokens(ADDED)
    check(tmp_path, tokenizer, samples())


@pytest.mark.parametrize("shape", ["llama-2", "mistral", "gemma"])
def test_spaces_that_get_their_marks_late(tmp_path, shape):
    """Without a token that is looked for in normal text, every shape takes that path."""
    vocab, merges = trained(None, MARK_SPACES)
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE[shape]
    tokenizer.add_tokens([AddedToken("<tag_12>", normalized=False)])
    rng = random.Random(4)
    mixed = [re.sub(" ", lambda _: rng.choice(" ▁"), text) for text in samples()]
    check(tmp_path, tokenizer, samples() + mixed)


@pytest.mark.parametrize("is_normal", [False, True])
def test_added_runs_of_spaces(tmp_path, byte_vocabulary, is_normal):
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), GPT_2
    added = [*(" " * count for count in (2, 3, 7)), "  \n", "\t", "data", "dat", "ata\xa0", "é"]
    tokenizer.add_tokens([AddedToken(it, normalized=is_normal) for it in added])
    rng, pieces = random.Random(5), [*added, *" dta", "e\u0301"]
    runs = ["".join(rng.choices(pieces, k=rng.randint(1, 40))) for _ in range(300)]
    check(tmp_path, tokenizer, samples() + runs)


@pytest.mark.parametrize("shape", ["o200k", "kimi", "deepseek", "starcoder"])
def test_every_character_has_the_references_class(tmp_path, shape):
    # Whatever is not cut off merges with the byte before or after it.
    alphabet = sorted(ByteLevel.alphabet())
    merges = [(byte, probe) for probe in "aA1!" for byte in alphabet if not byte.isascii()]
    merges += [(probe, byte) for byte, probe in merges]
    vocab = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    codes = [*range(0x80, 0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 97)]
    probes = [f"a{char}1 {char}! {char}A" for char in map(chr, codes)]
    check(tmp_path, tokenizer, [" ".join(probes[at : at + 64]) for at in range(0, len(codes), 64)])


@pytest.mark.parametrize("shape", ["gpt-2", "own-pattern"])
def test_tokenizing_in_the_callers_threads_leaves_no_pool_behind(tmp_path, byte_vocabulary, shape):
    code = """
    import ctypes, threading
    from batchring.compat import StreamingDataset

    class Heap(ctypes.Structure):
        _fields_ = [("head", ctypes.c_int * 7), ("used", ctypes.c_int), ("tail", ctypes.c_int * 2)]

    def in_a_thread(index):
        thread = threading.Thread(target=lambda: items.append(len(dataset[index])))
        thread.start()
        thread.join()

    describe_heap = ctypes.CDLL(None).mallinfo
    describe_heap.restype = Heap
    threads = len(os.listdir("/proc/self/task"))
    dataset, items = StreamingDataset(*job, 1 << 17), []
    in_a_thread(2)
    for _ in range(2):
        before = describe_heap().used
        for index in [0, 1] * 100:
            in_a_thread(index)
        # A thread frees its buffers after `join` has returned.
        support.wait_until(lambda: len(os.listdir("/proc/self/task")) <= threads)
    grown = describe_heap().used - before
    print(len(items), grown)
    """
    tokenizer = Tokenizer(models.BPE(*byte_vocabulary))
    tokenizer.pre_tokenizer = BYTE_LEVEL[shape]
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = support.write_jsonl(tmp_path / "data.jsonl", ["short", "long " * 900, "huge " * 20_000])
    shown = support.run(*support.python_command(code, [data, tmp_path])).stdout
    items, grown = map(int, shown.split())
    assert items == 401 and grown < 200 * 500


def with_added_tokens(folder, kind, added):
    """A tokenizer of 256 letters, whose file gives each of the `added` tokens the id beside it."""
    vocab = {token: id for id, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Tokenizer(
        {
            "wordpiece": models.WordPiece(vocab, unk_token="!"),
            "unigram": models.Unigram([(token, -1.0) for token in vocab], 0),
        }.get(kind, models.BPE(vocab, []))
    )
    tokenizer.pre_tokenizer = BYTE_LEVEL.get(kind, Punctuation())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    entries = [{"id": id, "content": token, "special": True, **flags} for token, id in added]
    definition = json.loads(tokenizer.to_str()) | {"added_tokens": entries}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["gpt-2", "prefix-space", "wordpiece", "unigram"])
@pytest.mark.parametrize(
    "added",
    [
        pytest.param([("<e>", 300), ("<f>", 301)], id="after a gap"),
        pytest.param([("<f>", 257), ("<e>", 256)], id="out of order"),
        pytest.param([("<e>", 256), ("<f>", 257), ("~", 258)], id="also in the vocabulary"),
        pytest.param([("<e>", 5), ("<f>", 6)], id="with ids that are taken"),
    ],
)
def test_an_added_token_has_pythons_id_whatever_its_file_says(tmp_path, kind, added):
    reference, text = with_added_tokens(tmp_path, kind, added), "a<e>b<f>c~d"
    assert any(reference.token_to_id(token) != id for token, id in added)
    data = support.write_jsonl(tmp_path / "data.jsonl", [text])
    found = support.read_documents(data, tokenizer=tmp_path, eos="<e>", split_special_tokens=False)
    assert found == [[*reference.encode(text).ids, reference.token_to_id("<e>")]]
